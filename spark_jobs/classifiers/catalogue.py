"""The models by name."""

from psembed.errors import require, require_extra
from psembed.learning.classifiers.networks import FNN, HNN, WideDeep
from psembed.spark_jobs.classifiers.deep import Deep
from psembed.spark_jobs.classifiers.learner import Learner
from psembed.spark_jobs.classifiers.mllib import FactorisationMachine, Logistic
from psembed.spark_jobs.classifiers.trees import Trees

LEARNERS: dict[str, Learner] = {
    "lr": Logistic(),
    "fm": FactorisationMachine(),
    "xgboost": Trees(),
    "wide-deep": Deep(WideDeep),
    "fnn": Deep(FNN),
    "hnn": Deep(HNN),
}


def learner_for(name: str, *, fitting: bool) -> Learner:
    """Refuses a model whose library is not installed."""
    require(name in LEARNERS, f"this psembed has no model {name!r}; upgrade psembed")
    learner = LEARNERS[name]
    if needed := learner.to_fit if fitting else learner.to_predict:
        require_extra(f"the model {name}", *needed)
    return learner
