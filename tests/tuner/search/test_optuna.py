"""A search is a set of ordinary Optuna studies."""

import matplotlib
import optuna
import pytest
from optuna.samplers import NSGAIISampler, RandomSampler, TPESampler
from optuna.trial import TrialState

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.batched import BatchedKey
from gemmtune.kernels.core.problem import Config, Problem
from gemmtune.kernels.dispatch import catalog
from gemmtune.tuner.search.ranker import Ranker
from gemmtune.tuner.search.screening import Screening
from gemmtune.tuner.search.space import Space
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.search.studies import Studies
from gemmtune.tuner.search.surrogate import Surrogate
from gemmtune.tuner.search.training import trained_ranker
from tests.samples import H100, KEY
from tests.tuner.fakes import FakeWorker, modelled

PROBLEM = Problem(KEY, 32)


def search(sampler, storage, trials=12, time_us=modelled):
    results = list(Screening([PROBLEM], FakeWorker(time_us), Strategy(sampler, trials, storage=storage), None).run())
    return results, optuna.load_study(study_name=None, storage=storage)


@pytest.mark.parametrize(
    "sampler",
    [
        "ranker",
        "tpe",
        RandomSampler(0),
        TPESampler(n_startup_trials=3, seed=0),
        NSGAIISampler(population_size=4, seed=0),
    ],
)
def test_a_trial_holds_the_parameters_and_the_time_that_were_measured(sampler):
    def time_us(problem, config):
        return None if config.kbatch == 2 else modelled(problem, config)

    results, study = search(sampler, optuna.storages.InMemoryStorage(), time_us=time_us)
    assert len({each.config for each in results}) == len(results)
    for result, trial in zip(results, study.trials, strict=True):
        assert trial.params == {**catalog.instances(KEY)[result.config.instance].params, "kbatch": result.config.kbatch}
        assert trial.state == (TrialState.FAIL if result.failure else TrialState.COMPLETE)
        assert trial.value == (None if result.failure else result.time_us)
    assert len({trial.params["family"] for trial in study.trials}) > 1 or sampler == "ranker"


def test_another_sampler_is_followed_where_its_proposal_is_valid():
    wanted = Config("hopper-32x64x128-w1x1-s4", 3)
    params = {**catalog.instances(KEY)[wanted.instance].params, "kbatch": 3}

    class Stubborn(RandomSampler):
        def sample_independent(self, study, trial, name, distribution):
            return params[name]

    (first, second), _ = search(Stubborn(), optuna.storages.InMemoryStorage(), trials=2)
    assert first.config == wanted != second.config


def test_the_ranker_follows_the_values_that_optuna_is_told():
    def later_kbatches(favoured):
        space = Space(PROBLEM, H100)
        studies, asked = Studies([space], Strategy(), Surrogate(Ranker([]), [space])), []
        for _ in range(4):
            for config, trial in [studies.ask(space) for _ in range(12)]:
                trial.study.tell(trial, modelled(PROBLEM, config) * (1 if config.kbatch == favoured else 2))
                asked.append(config.kbatch)
        return asked[12:]

    ones, twos = later_kbatches(1), later_kbatches(2)
    assert ones.count(1) > 2 * twos.count(1)
    assert twos.count(2) > 2 * ones.count(2)


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_a_stored_study_can_be_loaded_and_plotted(tmp_path):
    matplotlib.use("agg")
    results, study = search("ranker", f"sqlite:///{tmp_path}/studies.db", trials=6)
    assert study.user_attrs["problem"].items() >= {"op": "int4", "n": KEY.n, "m": 32}.items()
    assert study.best_trial.user_attrs["instance"] == min(results, key=lambda each: each.time_us).config.instance
    axes = optuna.visualization.matplotlib.plot_slice(study, ["kbatch"])
    labels = [label.get_text() for label in axes.get_xticklabels()]
    drawn = sorted((int(labels[int(x)]), y) for x, y in axes.collections[0].get_offsets().tolist())
    assert drawn == sorted((each.config.kbatch, each.time_us) for each in results)


def test_a_search_that_is_cut_short_leaves_no_trial_running():
    storage = optuna.storages.InMemoryStorage()
    results = Screening([PROBLEM], FakeWorker(modelled), Strategy("random", storage=storage), None).run()
    next(results)
    results.close()
    states = [trial.state for trial in optuna.load_study(study_name=None, storage=storage).trials]
    assert states == [TrialState.COMPLETE, TrialState.PRUNED]


@pytest.mark.parametrize(
    "mistake",
    [{"sampler": TPESampler}, {"storage": "studies.db"}, {"storage": "sqlite:////no/such/folder/a.db"}, {"storage": 3}],
)
def test_a_bad_sampler_or_storage_is_refused_at_once(mistake):
    with pytest.raises(InputError, match=f"Optuna {next(iter(mistake))}"):
        Strategy(**mistake)


def test_a_kernel_with_no_tile_or_footprint_is_searched_like_any_other():
    problem = Problem(BatchedKey(256, 256, batch=4), 16)
    footprints = catalog.candidates(problem, H100)
    assert None in footprints.values()
    ranker = trained_ranker(problem.key, H100, Strategy())
    worker = FakeWorker(lambda problem, config: 1 if footprints[config] is None else 2)
    screening = Screening([problem], worker, Strategy(trials=len(footprints)), ranker)
    assert len(list(screening.run())) == len(footprints)
    assert footprints[screening.fastest(problem, 1)[0]] is None
