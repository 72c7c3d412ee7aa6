"""What an array's own metadata or layout leaves open."""

from streampca.findings.kinds import doubt, warning

OF_ARRAYS = {
    "sample-axes.time": doubt(
        "{input} has its times along {time}, but its rows are taken along {axis}.",
        "To make each time a row, give --sample-axes {time}. Otherwise name the samples' axes.",
    ),
    "sample-axes.navigation": doubt(
        "{input} has the navigation axes {axes}, but only {axis} is taken as rows.",
        "To make each signal a row, give --sample-axes {axes}.",
    ),
    "sample-axes.bands": doubt(
        "The rows of {input} are taken along {axis}, though it is an image with several bands.",
        "To make each pixel a row, give --sample-axes {axes}. Otherwise name the samples' axes.",
    ),
    "sample-axes.slices": doubt(
        "Each row of {input} has values in only one slice along {axis}, and gaps in the others.",
        "To fit the slices that have values, give --sample-axes {axes} --missing drop.",
    ),
    "sample-axes.moment": doubt(
        "{input} holds one moment and has no time axis, so its own axes are taken as rows and "
        "columns.",
        "To make each file a row, give --sample-axes {time}.",
    ),
    "sample-axes.alone": doubt(
        "{input} holds one moment and has no time axis, so its own axes are taken as rows and "
        "columns.",
        "To keep those rows, give --sample-axes {axis}. To make each file a row, add more files "
        "and give --sample-axes {time}.",
    ),
    "gap-markers.attribute": doubt(
        "{input} has the attribute {attribute} = {values}, which is not applied.",
        "If it marks gaps, give --na-values={values}.",
    ),
    "gap-markers.fill": doubt(
        "{input} has the fill value {fill}, which counts as data wherever the array was not "
        "written.",
        "If it marks gaps, give --na-values={fill}.",
    ),
    "gap-markers.zero": doubt(
        "{input} has Zarr's fill value of 0, so its zeros are gaps, as xarray reads them.",
        "If they are data, write it again with fill_value=None.",
    ),
    "valid-range.attribute": doubt(
        "{input} has the attribute {attribute} = {values}, which is not applied.",
        "If some values beyond it mark gaps, give those to --na-values.",
    ),
    "valid-range.unusable": doubt(
        "The valid range of {input} is not applied, since {cause}.",
        "If some values mark gaps, give those to --na-values.",
    ),
    "end-stamps": doubt(
        "Each {time} of {input} is the turn of a month, and the bounds that it names are not "
        "there, so a mean for January may count as February's.",
        "Give the file or the Dataset that has them.",
    ),
    "time-units": doubt(
        "The {time} of {input} cannot be read as dates, so --where goes by its stored numbers, "
        "which are {units}.",
        "Give it units such as 'days since 2000-01-01', and one of CF's calendars.",
    ),
    "time-units.rest": doubt(
        "The units of {time} for {input} end in {rest!r}, which is passed over, so its times are "
        "taken as written.",
        "If that is a zone, spell it as an offset such as +01:00.",
    ),
    "masks": doubt("{input} has {mask} beside it, which is not applied.", "{remedy}"),
    "feature-types": doubt(
        "{input} holds features of several types ({types}), and all are read.",
        "To choose one, give --where '{label}={first}'.",
    ),
    "highly-variable": warning(
        "{input} marks {count:,} of its genes as highly_variable, and all are used. To keep to "
        "those, as scanpy does, give --column-mask highly_variable."
    ),
    "logged": doubt(
        "{input} is logged already, by its uns/log1p, and {steps} for raw counts.",
        "Name those with --dataset, such as layers/counts.",
    ),
    "attributes-unread": doubt(
        "{input} is in a file that cannot be opened again, so its attributes and coordinates are "
        "not read.",
        "Close the file and give its path.",
    ),
    "gains": doubt(
        "{input} has the attribute {attribute} = {values}, which is not applied.",
        "If it scales each column, give --column-weights an array of those factors.",
    ),
    "scale": warning(
        "{input} has the attribute {attribute} = {values}, which is not applied, so scores and "
        "variances are in the stored units."
    ),
    "scale.steps": doubt(
        "{input} has the attribute {attribute} = {values}, which is not applied, and which would "
        "change the result of {option}.",
        "To apply it, name it as CF does: scale_factor and add_offset.",
    ),
    "misfit-coordinate": doubt(
        "{label} has {shape} values where {input} needs {wanted}, so it is not used.",
        "If the file was cut off, write it again.",
    ),
}
