"""The mixture model, on made-up mixing laws whose best mixture is known."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.spatial.distance import cdist, pdist

from launcher.analysis.mixture import likelihood, model, process, proposal

pytestmark = pytest.mark.filterwarnings("error")

SHARES = np.array([0.6, 0.25, 0.1, 0.05])
FLOOR = 0.02
BEST = SHARES ** (2 / 3) / (SHARES ** (2 / 3)).sum() * (1 + 4 * FLOOR) - FLOOR  # where the slopes are equal


def losses(weights):
    """Each domain's loss is a power law of its own share."""
    return 2 + 0.2 * (weights + FLOOR) ** -0.5


def sweep(count, seed=0, noise=0.005):
    random = np.random.default_rng(seed)
    weights = random.dirichlet(np.ones(4), count)
    return weights, losses(weights) + random.normal(0, noise, (count, 4))


def assert_within(weights, lower=0.0, upper=1.0):
    assert np.allclose(weights.sum(axis=-1), 1, rtol=0, atol=1e-9)
    assert (weights >= lower).all() and (weights <= upper).all()


@pytest.fixture(scope="module")
def fitted():
    return model.fit(*sweep(40), SHARES)


def test_the_gradient_is_the_likelihoods():
    random = np.random.default_rng(0)
    weights = np.vstack([np.eye(4), np.repeat(sweep(6)[0], 2, axis=0)])
    runs = likelihood.Runs(*process.distinct(weights), random.uniform(0, 3, 16), random.uniform(0.2, 1.3, 16))
    vector = random.normal(0, 0.4, len(likelihood.PRIORS) + 8)
    numeric = approx_fprime(vector, lambda at: likelihood.negative_log_likelihood(at, runs)[0], 1e-6)
    assert likelihood.negative_log_likelihood(vector, runs)[1] == pytest.approx(numeric, abs=1e-3)


def test_it_predicts_unseen_mixtures_and_knows_how_well(fitted):
    unseen = sweep(200, seed=1)[0]
    mean, std = fitted.predict(unseen)
    errors = np.abs(mean - losses(unseen) @ SHARES)
    assert np.median(errors) < 0.003 and np.median(std) < 0.005
    assert np.mean(errors < 2 * std) > 0.8
    assert fitted.predict([1, 0, 0, 0])[1] > 3 * fitted.predict(BEST)[1]
    assert fitted.outliers == []


def test_the_proposal_is_the_laws_best_and_keeps_to_bounds(fitted):
    best = proposal.propose(fitted, 0, 1)
    assert_within(best)
    assert best == pytest.approx(BEST, abs=0.04)
    assert losses(best) @ SHARES < (losses(fitted.weights) @ SHARES).min()

    lower, upper = np.array([0, 0, 0.3, 0]), np.array([0.25, 1, 1, 0])
    bounded = proposal.propose(fitted, lower, upper)
    assert_within(bounded, lower, upper)
    assert bounded == pytest.approx([0.25, 0.45, 0.3, 0], abs=0.01)
    assert proposal.propose(fitted, SHARES, SHARES) == pytest.approx(SHARES)
    with pytest.raises(ValueError, match="bounds"):
        proposal.propose(fitted, 0, 0.2)


def test_effects_are_the_laws(fitted):
    rows = np.array([[0.25, 0.25, 0.25, 0.25], [0.1, 0.3, 0.3, 0.3]])
    for domain, effect in enumerate(model.effects(fitted, rows)):
        moved = rows + (np.eye(4)[domain] - rows) * 0.1 / (1 - rows[:, [domain]])
        assert effect == pytest.approx(((losses(moved) - losses(rows)) @ SHARES).mean(), abs=0.003)


def test_suggestions_are_new_distinct_and_better_than_draws(fitted):
    lower, upper = np.full(4, 0.05), np.full(4, 0.6)
    batch = proposal.suggest(fitted, lower, upper, 8)
    assert batch.shape == (8, 4)
    assert_within(batch, lower, upper)
    assert min(pdist(batch, "cityblock").min(), cdist(batch, fitted.weights, "cityblock").min()) >= 0.04
    assert (losses(batch) @ SHARES).max() < np.quantile(losses(fitted.weights) @ SHARES, 0.25)
    assert len(proposal.suggest(fitted, SHARES, SHARES, 3)) == 1


def test_units_row_order_and_a_metric_given_twice_change_nothing():
    weights, values = sweep(20)
    total = values @ SHARES
    mean, std = model.fit(weights, total, [1]).predict(BEST)
    assert model.fit(weights, total, [1]).predict(BEST) == (mean, std)
    other = model.fit(weights[::-1], np.c_[total, total][::-1] * 1e-6 - 5, [0.5, 0.5]).predict(BEST)
    assert (other[0] + 5) * 1e6 == pytest.approx(mean, abs=1e-3)
    assert other[1] * 1e6 == pytest.approx(std, rel=0.05)


def test_seeds_average_out_and_share_a_fold():
    random = np.random.default_rng(0)
    mixtures = sweep(12)[0]
    weights = np.tile(mixtures, (16, 1))
    truth = losses(weights) @ SHARES
    mean, std = model.fit(weights, truth + random.normal(0, 0.04, len(truth)), [1]).predict(weights)
    assert np.abs(mean - truth).mean() < 0.015 and 0.004 < np.median(std) < 0.025

    # Neither a row's value nor its repeats' reaches its prediction, through the settings or otherwise.
    changed = truth + 0.2 * (np.arange(len(truth)) % 12 == 0)
    before, after = (model.cross_validate(weights, values, [1]).predicted for values in (truth, changed))
    assert (before[::12] == after[::12]).all() and (before != after).any()


def test_validation_tells_a_law_from_noise():
    found = model.cross_validate(*sweep(20), SHARES)
    assert found.spearman > 0.9 and found.p_value < 0.01
    noise = [
        model.cross_validate(sweep(20, seed)[0], np.random.default_rng(99 + seed).normal(size=20), [1])
        for seed in range(12)
    ]
    assert np.mean([each.spearman for each in noise]) < 0.1
    assert sum(each.p_value < 0.05 for each in noise) <= 1


def test_diverged_runs_are_set_aside_but_a_cliff_is_not():
    weights, values = sweep(40)
    total = values @ SHARES
    total[[3, 17]] = 1e30, total[17] + 0.6
    robust = model.fit(weights, total, [1])
    assert robust.outliers == [3, 17]
    assert (losses(proposal.propose(robust, 0, 1)) - losses(BEST)) @ SHARES < 0.005

    weights[:5, 3] = 0
    weights /= weights.sum(axis=1, keepdims=True)
    cliff = model.fit(weights, weights[:, 3] + 20 * (weights[:, 3] == 0), [1])
    assert cliff.outliers == [] and proposal.propose(cliff, 0, 1)[3] > 0


def test_more_runs_than_the_settings_are_learnt_from_all_count():
    weights, values = sweep(600, noise=0.02)
    large = model.fit(weights, values @ SHARES, [1])
    assert len(large.processes[0].features) == 600
    assert np.median(np.abs(large.predict(weights)[0] - losses(weights) @ SHARES)) < 0.004


@pytest.mark.parametrize(
    ("weights", "values", "ranked"),
    [
        ([[0.5, 0.5]], [1], False),
        ([[0.5, 0.5]] * 3, [1, 2, 3], False),
        ([[0.2, 0.8], [0.5, 0.5], [0.9, 0.1]], [3, 1, 2], False),
        (np.eye(5), [1, 2, 3, 4, 5], True),
        (sweep(9)[0], [0.1] * 9, False),
        (sweep(9)[0], [0] * 8 + [1], True),
        ([[share, 0.8 - share, 0.2, 0] for share in np.linspace(0, 0.8, 9)], np.arange(9.0), True),
    ],
    ids=["one run", "one mixture", "three runs", "one-hot", "constant", "ties", "fixed domains"],
)
def test_thin_data_gives_finite_answers(weights, values, ranked):
    thin = model.fit(weights, values, [1])
    best, batch = proposal.propose(thin, 0, 1), proposal.suggest(thin, 0, 1, 3)
    assert_within(np.vstack([best, batch]))
    assert len(np.unique(np.vstack([batch, thin.weights]), axis=0)) == 3 + len(np.unique(thin.weights, axis=0))
    assert np.isfinite([*np.ravel(thin.predict(batch)), *model.effects(thin, weights)]).all()
    assert min(values) - np.ptp(values) <= thin.predict(best)[0] <= max(values)
    assert (model.cross_validate(weights, values, [1]).spearman is not None) == ranked
