"""A design turns the row labels of `--regress-out` into the terms of a regression.

Each row carries one float64 for each label. That of a category is a hash of its name, so that it is
the same in every job, whichever categories that has met and in whatever order.
"""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from streampca import wording
from streampca.core.arrays import Array, Floats
from streampca.errors import InputError

NUMBERS, TIMES, CATEGORIES = "numbers", "times", "categories"
MOST_TERMS = 1000


def code_of(category: str) -> float:
    digest = hashlib.sha256(category.encode(errors="surrogatepass")).digest()
    return float(int.from_bytes(digest[:8]) >> 11)


class Covariate(NamedTuple):
    """A covariate is one label. It makes one term, or else one for each of its categories."""

    name: str
    kind: str
    calendar: str = ""  # of times, which are counted in seconds; or units that name no dates
    categories: tuple[str, ...] = ()  # in sorted order
    origin: float = 0.0  # that is taken off its numbers

    @property
    def terms(self) -> tuple[str, ...]:
        return self.categories if self.kind == CATEGORIES else ("",)

    @property
    def holding(self) -> str:
        return f"{self.kind} ({self.calendar})" if self.calendar else self.kind

    def __str__(self) -> str:
        if self.kind == CATEGORIES:
            return f"the means of {wording.count(len(self.categories), 'group')} by {self.name}"
        return f"a linear trend in {self.name}"


@dataclass(frozen=True)
class Design:
    """A design lists the covariates in the order in which each row carries them."""

    covariates: tuple[Covariate, ...]

    @classmethod
    def parsed(cls, text: str) -> "Design":
        """Undo `text`."""
        listed = (Covariate(**each) for each in json.loads(text))
        return cls(tuple(each._replace(categories=tuple(each.categories)) for each in listed))

    @property
    def text(self) -> str:
        """This is the JSON that files hold."""
        return json.dumps([each._asdict() for each in self.covariates])

    @cached_property
    def terms(self) -> list[tuple[int, str]]:
        """This lists, for each term, its covariate's position and any category."""
        return [(at, term) for at, each in enumerate(self.covariates) for term in each.terms]

    @property
    def are_categories(self) -> Array:
        """This tells for each term whether it stands for a category."""
        return np.array([self.covariates[at].kind == CATEGORIES for at, _ in self.terms], bool)

    def matrix(self, row_info: Array | None) -> csr_array:
        """Return each row's terms. Only a row that is to be dropped may have another category."""
        assert row_info is not None
        carried = row_info["covariates"]
        values, columns = np.ones(carried.shape), np.zeros(carried.shape, np.int32)
        for at, (covariate, (codes, places)) in enumerate(
            zip(self.covariates, self._codes, strict=True)
        ):
            if covariate.kind == CATEGORIES:
                columns[:, at] = places.take(codes.searchsorted(carried[:, at]), mode="clip")
            else:
                values[:, at], columns[:, at] = carried[:, at] - covariate.origin, places[0]
        pointers = np.arange(0, carried.size + 1, carried.shape[1], dtype=np.int32)
        shape = len(carried), len(self.terms)
        return csr_array((values.ravel(), columns.ravel(), pointers), shape=shape)

    def about(self, origins: Floats) -> "Design":
        """Return the design whose numbers count from `origins`, which has one for each term."""
        by_term, moved = dict(zip(self.terms, origins.tolist(), strict=True)), []
        for at, each in enumerate(self.covariates):
            moved.append(each if each.kind == CATEGORIES else each._replace(origin=by_term[at, ""]))
        return Design(tuple(moved))

    def joined(self, other: "Design") -> "Design":
        """Return the design that has the categories of both, or refuse if they differ otherwise."""
        ours, theirs = (
            ", ".join(f"{each.name} as {each.holding}" for each in design.covariates)
            for design in (self, other)
        )
        if ours != theirs:
            raise InputError(
                f"Some of the rows were fitted with --regress-out on {ours}, and others on "
                f"{theirs}. Give every input the same labels, in the same order."
            )
        pairs = zip(self.covariates, other.covariates, strict=True)
        return Design(
            tuple(
                a._replace(categories=tuple(sorted({*a.categories, *b.categories})))
                for a, b in pairs
            )
        )

    def places_in(self, wider: "Design") -> Array:
        """Return the position of each of our terms among those of `wider`."""
        places = {term: at for at, term in enumerate(wider.terms)}
        return np.array([places[term] for term in self.terms], int)

    def with_only(self, is_met: Array) -> "Design":
        """Return the design without the categories whose terms are false in `is_met`."""
        met = {term for term, kept in zip(self.terms, is_met, strict=True) if kept}
        return Design(
            tuple(
                each._replace(categories=tuple(c for c in each.categories if (at, c) in met))
                for at, each in enumerate(self.covariates)
            )
        )

    @cached_property
    def _codes(self) -> list[tuple[Floats, Array]]:
        """These are each covariate's codes in rising order, and the positions of their terms."""
        found, first = [], 0
        for each in self.covariates:
            codes = np.array([code_of(term) for term in each.terms])
            found.append((np.sort(codes), first + codes.argsort()))
            first += len(codes)
        return found
