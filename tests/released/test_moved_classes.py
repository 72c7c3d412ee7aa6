"""Each class of the mathematics that a pickle of 8fb3884 names is found under that name."""

import pickle

import pytest

NAMED = {
    "design": "Covariate Design",
    "labels.columns": "Columns Coordinate Grid",
    "least_squares": "LeastSquares",
    "model.data": "Model Origin",
    "model.monitor": "Contributions Diagnostics",
    "prepare.column_steps": "CenterBy Clip FillAbsent Pearson Poisson RegressOut",
    "prepare.row_steps": "Log1p NormalizeL2 NormalizeTotal StandardNormalVariate",
    "prepare.steps": "Steps",
    "reductions.joint": "JointMoments",
    "reductions.moments": "Moments",
}


@pytest.mark.parametrize("module", NAMED)
def test_a_class_is_found_under_its_released_module(module):
    for name in NAMED[module].split():
        assert pickle.loads(f"cstreampca.core.{module}\n{name}\n.".encode()).__name__ == name
