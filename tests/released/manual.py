"""The names that the manual of the release 8fb3884 shows, apart from its table of options."""

PUBLIC = (
    "fit reduce transform inverse merge export recall calibrate load annotate compare run rollback "
    "report plot_scree plot_loadings plot_scores plot_biplot plot_correlation_circle "
    "plot_time_series plot_score_image plot_diagnostics PCA IncrementalPCA Model Moments "
    "StreamPCAError InputError RunError OutputBusyError StreamPCAWarning"
)

# The parameters that can be given by position or by name, and after a star those by name.
SIGNATURES = {
    "fit": "data output",
    "reduce": "data output model",
    "transform": "model data output",
    "inverse": "model scores output",
    "merge": "models output",
    "export": "model output",
    "recall": "model data",
    "calibrate": "model data output",
    "load": "path",
    "annotate": "adata model scores",
    "compare": "old new",
    "run": "config",
    "rollback": "config to",
    "report": "model output scores",
    "plot_scree": "model * log cumulative ax",
    "plot_loadings": "model * component scaling variable ax",
    "plot_scores": "model scores * color_by ax",
    "plot_biplot": "model scores * ax",
    "plot_correlation_circle": "model * components ax",
    "plot_time_series": "model scores * ax",
    "plot_score_image": "model scores * component ax",
    "plot_diagnostics": "model scores * ax",
    "Model.transform": "self * labelled",
    "Model.inverse_transform": "self scores * n_components center_by regress_out",
    "Model.diagnostics": "self * confidence labelled",
    "Model.save": "self path * overwrite moments",
    "Model.loadings": "self scaling",
    "Model.to_xarray": "self scaling",
    "Moments.of": "* weights",
    "PCA": "n_components * whiten copy svd_solver tol iterated_power n_oversamples "
    "power_iteration_normalizer random_state batch_size dataset memory workers ddof",
    "PCA.fit": "self X * sample_weight",
    "PCA.partial_fit": "self X * sample_weight",
    "PCA.score": "self X * sample_weight",
}

ATTRIBUTES = {
    "Model": "components explained_variance explained_variance_ratio total_variance mean scale "
    "column_index input_columns column_names column_weights n_components rows rows_dropped "
    "rows_masked rotation varimax rotated_variance residuals rounding_floor below_floor spectrum "
    "sampling_error separation separated id options inputs notes version summary moments "
    "contributions affine",
    "diagnostics": "t2 spe t2_limit spe_limit outliers",
    "contributions": "t2 spe",
    "PCA": "model_ to_sklearn score_samples get_precision "
    # It also promises those of scikit-learn's class.
    "components_ explained_variance_ explained_variance_ratio_ singular_values_ mean_ "
    "noise_variance_ n_components_ n_samples_ n_features_in_",
}

# Each command's flags that are not in the table of options.
OWN_FLAGS = {
    "": "--install-completion --show-completion",
    "fit": "-o --output --json",
    "reduce": "-o --output --json --model",
    "transform": "-o --output --json",
    "inverse": "-o --output --json",
    "export": "-o --output",
    "recall": "--json",
    "calibrate": "-o --output --json",
    "inspect": "--json",
    "merge": "-o --output --json",
    "compare": "--json",
    "run": "--json",
    "rollback": "--to --json",
    "report": "-o --output --scores",
}

JOB_KEYS = (
    "inputs output model window half_life calibrate keep_missing append_only align scores_format "
    "rescore keep on_error allow_missing_chunks hold_on_alert"
)
NOT_JOB_KEYS = "moments refine overwrite client dry_run progress"  # of the options of `reduce`
ALERT_KEYS = "max_angle max_outlier_fraction max_input_age repeat"


def below(parent, keys):
    return " ".join(f"{parent}.{key}" for key in keys.split())


OF_A_MODEL = (
    "rows columns n_components explained_variance explained_variance_ratio total_variance "
    "rounding_floor components_below_floor sampling_error separated model model_id warnings"
)
OF_A_JOB = (
    f"{OF_A_MODEL} layout rows_dropped values_imputed columns_left_out rows_masked steps "
    "inputs_excluded rows_excluded columns_excluded columns_ignored columns_absent route "
    "iterations residuals last_change rotated_variance components_used diagnostics rows_read "
    "rows_written outputs outputs_skipped report kernel seconds peak_memory_bytes "
    "predicted_peak_memory_bytes"
)
OF_A_PLAN = (
    "route kernel passes passes.memory_bytes predicted_peak_memory_bytes memory_budget_bytes "
    "scratch_bytes model_bytes output_bytes solve_memory_bytes"
)
OF_DIAGNOSTICS = "confidence t2_limit spe_limit rows t2_outliers spe_outliers outliers"
OF_DRIFT = (
    "max_angle separated_components principal_angles swapped mean_shift explained_by_old "
    "explained_by_new columns_added columns_removed columns columns_compared "
) + below("columns", "column mean_shift spread_ratio loading_change")
OF_A_NIGHT = (
    f"{OF_A_MODEL} status run exit_status time inputs inputs_read inputs_removed inputs_skipped "
    "inputs_too_old inputs_kept_out drift tonight alerts not_judged"
)
OF_TONIGHT = (
    "model_id t2_limit spe_limit rows outliers outlier_fraction t2_outliers spe_outliers explained "
    f"{below('columns', 'column share')} "
    f"{below('files', 'input rows outliers first_time last_time')} "
    f"{below('worst_rows', 'input row t2 spe excess labels')}"
)

# The keys of what each command prints with `--json`. A dot leads into an object or a list of them.
SUMMARIES = {
    "fit counts-0.h5 -d X -k 2 -o new.h5 --dry-run": OF_A_PLAN,
    "fit counts-0.h5 -d X -k 2 -o new.h5": OF_A_JOB,
    "reduce counts-0.h5 -d X -k 2 --diagnostics -o reduced.h5": (
        f"{OF_A_JOB} {below('diagnostics', OF_DIAGNOSTICS)}"
    ),
    "transform new.h5 counts-1.h5 -d X -o scores.h5": OF_A_JOB,
    "inverse new.h5 scores.h5 -o restored.npy": OF_A_JOB,
    "merge new.h5 -k 3 -o merged.h5": OF_A_JOB,
    "calibrate new.h5 counts-1.h5 --allow limits -o calibrated.h5": (
        "model_id model rows rows_left_out confidence t2_limit spe_limit t2_outliers_before "
        "spe_outliers_before"
    ),
    "recall new.h5 counts-1.h5": (
        "rows rows_left_out queries neighbours model_id "
        + below("recall", "n_components cosine inner_product distance")
    ),
    "compare new.h5 unit.h5": OF_DRIFT,
    "inspect absent.h5": "error exit_status",
}
