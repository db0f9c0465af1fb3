"""Each metric by scikit-learn or statsmodels."""

import statsmodels.api as sm
from scipy.special import logit
from sklearn import metrics as sk


def references(outcome, risk, threshold):
    flagged, score = risk >= threshold, logit(risk)
    (_, false), (_, hits) = sk.confusion_matrix(outcome, flagged)
    return {
        "auroc": sk.roc_auc_score(outcome, risk),
        "auprc": sk.average_precision_score(outcome, risk),
        "accuracy": sk.accuracy_score(outcome, risk > 0.5),
        "sensitivity": sk.recall_score(outcome, flagged),
        "specificity": sk.recall_score(outcome, flagged, pos_label=0),
        "precision": sk.precision_score(outcome, flagged),
        "f1": sk.f1_score(outcome, flagged),
        "log_loss": sk.log_loss(outcome, risk),
        "brier": sk.brier_score_loss(outcome, risk),
        "calibration_slope": sm.Logit(outcome, sm.add_constant(score)).fit(disp=0).params[1],
        "calibration_intercept": sm.Logit(outcome, score * 0 + 1, offset=score)
        .fit(disp=0)
        .params[0],
        "observed_expected": outcome.sum() / risk.sum(),
        "net_benefit": (hits - false * threshold / (1 - threshold)) / len(risk),
    }
