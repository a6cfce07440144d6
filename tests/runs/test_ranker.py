import json

import pytest

from psembed.errors import InputError
from psembed.runs.ranker import StoredRanker
from psembed.runs.storage.places import LocalPlace

WHOLE = {"format": 1, "shape": "directed", "features": ["a", "b"], "low": [0, 0], "high": [1, 1]}
WHOLE["layers"] = [{"weights": [[1], [2]], "biases": [0]}]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "has format 2, and this psembed reads 1; upgrade"),
        ({"low": [0]}, "sizes of its layers do not agree"),
        ({"layers": [{"weights": [[1]], "biases": [0]}]}, "sizes of its layers do not agree"),
        ({"high": [1, float("nan")]}, "is damaged: high.1"),
    ],
)
def test_a_ranker_that_cannot_score_is_refused(tmp_path, change, message):
    (file := tmp_path / "ranker.json").write_text(json.dumps(WHOLE))
    assert StoredRanker.load(LocalPlace(file)).layers[0].weights == [[1], [2]]
    file.write_text(json.dumps(WHOLE | change))
    with pytest.raises(InputError, match=message):
        StoredRanker.load(LocalPlace(file))
