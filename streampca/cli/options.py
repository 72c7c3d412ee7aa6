"""The commands' options, their panels in `--help` and their completion all come from the table."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from streampca.cli.session import Session
from streampca.credentials import redacted
from streampca.options.parsing import choices_of, is_switch
from streampca.options.table import ROWS, accepted_by

_REPEATED = "streampca.repeated"
_JSON = typer.Option("--json", help="Print the summary as one JSON object.")


class RedactingGroup(TyperGroup):
    """The group of commands. Its usage errors repeat stray arguments, which may be signed URLs."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if hasattr(error, "message"):  # typer does not export the class of these errors
                error.message = redacted(error.message)
            raise


class PanelledCommand(TyperCommand):
    """This command shows its help in panels. typer's own need rich, which is slow to import."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Note the options that are given several values, of which the last would win unseen."""
        given = Counter(self.make_parser(ctx).parse_args(list(args))[2])
        takes_one = (
            each
            for each in given
            if isinstance(each, TyperOption) and not (each.multiple or each.is_flag)
        )
        ctx.meta[_REPEATED] = [max(each.opts, key=len) for each in takes_one if given[each] > 1]
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(each.metavar) for each in self.params if _is_argument(each))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        panels: dict[str, list[Any]] = defaultdict(list, Arguments=[], Options=[])
        parameter: Any
        for parameter in self.get_params(ctx):
            if _is_argument(parameter):  # whose own record would show its Python type
                panels["Arguments"].append((parameter.metavar, parameter.help))
            else:
                panel = getattr(parameter, "rich_help_panel", None) or "Options"
                panels[panel].append(parameter.get_help_record(ctx))
        for panel, records in panels.items():
            with formatter.section(panel):
                formatter.write_dl(list(filter(None, records)))


def _is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def flag_of(name: str) -> Any:
    """Return typer's description of an option. Its value stays text until `parse_options`."""
    row = ROWS[name]
    return typer.Option(
        *row.flags,
        metavar=" ".join(row.usage.split()[len(row.flags) :]) or None,
        help=row.help,
        rich_help_panel=row.panel,
        autocompletion=(lambda: choices_of(name)) if choices_of(name) else None,
    )


def in_a_session(command: Callable[..., None]) -> Callable[..., None]:
    """Return the function that typer calls for a command whose first argument is a `Session`.

    It takes the command's other arguments, and all the options of the verb of that name.
    """
    (_, *own), verb = signature(command).parameters.values(), command.__name__
    annotations: dict[str, Any] = {"context": typer.Context}
    for name in accepted_by(verb):
        if ROWS[name].flags and name not in command.__annotations__:
            kind: Any = bool | None if is_switch(name) else str | None
            kind = list[str] | None if ROWS[name].repeats else kind
            annotations[name] = Annotated[kind, flag_of(name)]
    annotations["json"] = Annotated[bool | None, _JSON]
    added = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    ]

    @wraps(command)
    def run(**given: Any) -> None:
        with Session(verb, given) as session:
            for flag in given["context"].meta[_REPEATED]:
                session.observer.warn(f"{flag} is given more than once, and only the last counts.")
            command(session, *(given[each.name] for each in own))

    run.__signature__ = Signature([*own, *added])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
    return run
