import random
from dataclasses import dataclass, replace
from itertools import product

import pytest

from launcher.tune.search import OutOfTime, search
from launcher.tune.trial import BUG, GPU_OOM, HANG, HOST_OOM, OK, SMALL_SHM, Setting, Trial


@dataclass(frozen=True)
class Trainer:
    limit: int = 1000
    knee: float = 50  # the batch size that reaches half the top speed
    needs: float = 3  # the workers it takes to feed the top speed
    crowding: float = 0.0  # what each worker costs
    noise: float = 0.0
    seed: int = 0

    def speed(self, batch, workers):
        fed = 1 if workers is None else max(workers, 0.6) / self.needs
        return 1000 * min(batch / (batch + self.knee), fed) / (1 + self.crowding * (workers or 0))

    def __call__(self, setting):
        if setting.batch_size > self.limit:
            return Trial(setting, GPU_OOM)
        luck = random.Random(f"{self} {setting}").gauss(1, self.noise)
        speed = self.speed(setting.batch_size, setting.num_workers) * luck
        return Trial(setting, OK, speed, self.noise, gpu_memory_share=0.1 + 0.8 * setting.batch_size / self.limit)


def simulations(noise):
    """Each trainer with its result, and the share of the best possible throughput that the result reaches."""
    grid = product((5, 13, 48, 200, 777, 2100, 5000), (0.01, 0.1, 1), (1, 3, 12), (0, 0.01), (8, 32, 256), (4, 16))
    for seed, (limit, knee, needs, crowding, batch, most) in enumerate(grid):
        trainer = Trainer(limit, knee * limit, needs, crowding, noise, seed)
        result = search(trainer, Setting(batch, 2), most)
        top = max(trainer.speed(limit, workers) for workers in range(most + 1))
        yield trainer, result, trainer.speed(result.best.batch_size, result.best.num_workers) / top


def failing(when, outcome):
    return lambda setting: Trial(setting, outcome) if when(setting) else Trainer()(setting)


def test_without_noise_sixteen_trials_find_the_speed_and_the_bound():
    for trainer, result, reached in simulations(0):
        assert len(result.trials) <= 16, trainer
        assert reached >= 0.95, trainer
        assert trainer.limit / 1.1 <= result.max_safe_batch <= trainer.limit
        assert not result.safe_is_lower_bound
        assert replace(result.best, repeat=1) in [trial.setting for trial in result.trials]


def test_with_noise_the_choice_stays_close_to_the_best():
    reached = [share for _, _, share in simulations(0.02)]
    assert sum(share >= 0.95 for share in reached) >= 0.98 * len(reached)
    assert min(reached) >= 0.92


def test_a_search_replays_and_runs_nothing_twice():
    result = search(Trainer(noise=0.02), Setting(32, 2), 8)
    cached = {trial.setting: trial for trial in result.trials}
    assert search(cached.pop, Setting(32, 2), 8) == result


def test_of_equally_fast_settings_the_smallest_wins():
    assert search(Trainer(limit=20, knee=0, needs=0.5), Setting(16, 4), 4).best == Setting(1, 0)


def test_nothing_is_tried_between_speeds_that_noise_explains():
    def sizes(noise):
        result = search(lambda s: Trial(s, OK, 100 if s.batch_size >= 32 else 95, noise), Setting(32, None), 0)
        return {trial.setting.batch_size for trial in result.trials if trial.setting.batch_size < 32}

    assert sizes(0.05) == {8} < sizes(0.001)


def test_a_search_that_runs_out_of_time_at_any_trial_gives_the_best_so_far():
    whole = search(Trainer(noise=0.02), Setting(32, 2), 8).trials
    for count in range(1, len(whole)):
        known = {trial.setting: trial for trial in whole[:count]}

        def run(setting, known=known):
            if setting not in known:
                raise OutOfTime(60)
            return known[setting]

        result = search(run, Setting(32, 2), 8)
        assert (result.trials, result.cut_short_at_s, known[result.best].outcome) == (whole[:count], 60, OK)


def test_a_job_without_workers_gets_none():
    assert {trial.setting.num_workers for trial in search(Trainer(), Setting(8, None), 8).trials} == {None}


def test_growth_stops_when_the_gpu_is_nearly_full():
    result = search(lambda s: Trial(s, OK, s.batch_size, gpu_memory_share=s.batch_size / 135), Setting(8, None), 0)
    assert (result.max_safe_batch, result.safe_is_lower_bound) == (128, True)
    assert "95%" in result.stopped


def test_growth_ends_on_a_plateau_without_a_gpu():
    result = search(lambda s: Trial(s, OK, min(s.batch_size, 32)), Setting(8, None), 0)
    assert (result.best.batch_size, result.max_safe_batch, result.safe_is_lower_bound) == (32, 256, True)


@pytest.mark.parametrize("outcome", [HOST_OOM, SMALL_SHM, HANG])
def test_trouble_from_workers_does_not_move_the_bound(outcome):
    result = search(failing(lambda s: s.num_workers > 2, outcome), Setting(32, 8), 16)
    assert result.best.num_workers == 2
    assert 910 <= result.max_safe_batch <= 1000


@pytest.mark.parametrize(("outcome", "at_least"), [(HOST_OOM, False), (SMALL_SHM, True), (HANG, True)])
def test_only_running_out_of_memory_gives_an_exact_bound(outcome, at_least):
    result = search(failing(lambda s: s.batch_size > 100, outcome), Setting(16, 2), 4)
    assert result.safe_is_lower_bound == at_least
    assert (64 if at_least else 91) <= result.max_safe_batch <= 100


def test_a_bug_ends_the_search():
    result = search(failing(lambda s: s.batch_size > 100, BUG), Setting(32, 2), 4)
    assert (result.best, result.max_safe_batch, result.failure) == (None, None, result.trials[-1])


def test_nothing_is_recommended_when_nothing_fits():
    result = search(Trainer(limit=0), Setting(32, 2), 4)
    assert (result.best, result.failure.setting.batch_size) == (None, 1)


def test_a_choice_that_fails_its_confirmation_is_dropped():
    result = search(failing(lambda s: s.repeat and s.batch_size > 300, GPU_OOM), Setting(32, 2), 4)
    assert result.best.batch_size <= 300
