"""The power configuration: its logic by itself, and what the real provider is sent."""

import contextlib
import threading

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, initialize, invariant, rule

import inlay
from inlay.runtime.power import MODES, Governor, Setting
from tests.support.provider_log import provider_log
from tests.support.stress import stress
from tests.support.vendors import needs_emulator

LATENCIES = st.sampled_from([None, 10, 100])


class Chip:
    """Stands in for the provider: it holds the last setting that it was sent."""

    def __init__(self, latency=None):
        self.setting, self.fails = Setting("default", latency), False

    def send(self, setting):
        assert setting.mode != "default", "the provider would abort"
        if self.fails:
            self.setting = None
            raise inlay.VendorError("it failed", "try again")
        assert setting != self.setting, "an unchanged setting was sent again"
        self.setting = setting

    def serves(self, request):
        is_quick = request.rpc_latency is None or (self.setting.rpc_latency or 1e9) <= request.rpc_latency
        return MODES.index(self.setting.mode) >= MODES.index(request.mode) and is_quick


class PowerLogic(RuleBasedStateMachine):
    runs = Bundle("runs")

    @initialize(default=st.sampled_from(MODES), idle=st.sampled_from(MODES), latency=LATENCIES)
    def open(self, default, idle, latency):
        self.chip, self.idle, self.running = Chip(latency), Setting(idle, latency), []
        self.governor = Governor(Setting(default, latency), idle, self.chip.send, threading.RLock())

    @rule(target=runs, mode=st.sampled_from([None, *MODES]), latency=LATENCIES)
    def begin(self, mode, latency):
        request = self.governor.request(mode, latency)
        self.governor.begin(request)
        self.running.append(request)
        return request

    @rule(request=consumes(runs))
    def end(self, request):
        self.running.remove(request)
        self.governor.end(request)

    @invariant()
    def no_run_is_below_its_request_and_none_far_above(self):
        assert all(map(self.chip.serves, self.running))
        wanted = max((request.mode for request in self.running or [self.idle]), key=MODES.index)
        assert self.chip.setting.mode in ({wanted, "balanced"} if wanted == "default" else {wanted})
        assert (self.governor.state.mode, len(self.governor.state.wishes)) == (
            self.chip.setting.mode,
            len(self.running),
        )

    def teardown(self):
        if hasattr(self, "governor"):
            self.governor.close()
            self.running = []
            self.no_run_is_below_its_request_and_none_far_above()
            assert self.chip.setting.rpc_latency == self.idle.rpc_latency


TestPowerLogic = PowerLogic.TestCase
TestPowerLogic.settings = settings(
    max_examples=150, stateful_step_count=25, derandomize=True, deadline=None, database=None
)


def starts_below_its_request(lock):
    """One thread is in the middle of sending a low mode when another begins a burst run."""
    chip, sending, may_finish, seen = Chip(), threading.Event(), threading.Event(), []

    def send(setting):
        if setting.mode == "power_saver":
            sending.set()
            may_finish.wait(10)
        chip.send(setting)

    def run_at_burst():
        governor.begin(Setting("burst"))
        seen.append(chip.setting.mode)

    governor = Governor(Setting("balanced"), "balanced", send, lock)
    slow, quick = (
        threading.Thread(target=governor.begin, args=[Setting("power_saver")]),
        threading.Thread(target=run_at_burst),
    )
    slow.start()
    assert sending.wait(10)
    quick.start()
    quick.join(1)
    may_finish.set()
    slow.join()
    quick.join()
    return seen != ["burst"]


def test_the_lock_keeps_a_run_from_starting_below_its_request():
    assert not starts_below_its_request(threading.RLock())
    assert starts_below_its_request(contextlib.nullcontext())


def test_a_failed_change_leaves_no_request_behind():
    chip = Chip()
    governor = Governor(Setting("balanced"), "balanced", chip.send, threading.RLock())
    chip.fails = True
    with pytest.raises(inlay.VendorError):
        governor.begin(Setting("burst"))
    chip.fails = False
    governor.begin(Setting("balanced"))
    assert (chip.setting.mode, governor.state.wishes) == ("balanced", ("balanced",))


def test_bad_settings_never_reach_the_provider(network):
    bundle, samples = network
    for options in ({"power": "brust"}, {"idle_power": 3}, {"rpc_latency": "9"}, {"rpc_latency": 0}):
        with pytest.raises(ValueError, match=r"power mode|RPC latency"):
            inlay.Session(bundle, **options)
    with inlay.Session(bundle) as session, pytest.raises(ValueError, match='nearest is "burst"'):
        session.run(samples[0], power="Burst")


THREADS = """
x = {"x0": numpy.zeros((4, 64))}
session = inlay.Session(sys.argv[1], on="emulator", power="high_performance", idle_power="power_saver", rpc_latency=200)
mark("default"); session.run(x)
mark("override"); session.run(x, power="burst", rpc_latency=10)
mark("unchanged")
for _ in range(20):
    threads = [threading.Thread(target=session.run, args=[x], kwargs={"power": "power_saver"}) for _ in range(8)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
mark("closing"); session.close(); mark("closed")
"""


@needs_emulator
def test_the_provider_gets_one_id_and_the_expected_modes(network):
    assert provider_log(THREADS, network[0]) == (
        "Create 200 power_saver default high_performance power_saver override burst 10 200 power_saver "
        "unchanged closing Destroy closed"
    )


GENERATION = """
with inlay.Session(sys.argv[1], on="emulator") as session:
    mark("first"); answer = session.generate("hi", max_tokens=6, power="burst")
    next(answer); mark("rest"); list(answer); mark("closing")
mark("closed")
"""


@pytest.mark.slow
@needs_emulator
def test_a_generation_holds_its_mode_on_every_graph(built):
    assert provider_log(GENERATION, built.output) == (
        "Create Create balanced balanced first burst burst rest balanced balanced closing Destroy Destroy closed"
    )


@pytest.mark.slow
@needs_emulator
def test_many_sessions_against_many_threads(network):
    rounds = list(stress(*network, on="emulator", sessions=6, threads=16, runs=640))
    assert sum(each.wrong for each in rounds) == 0
    assert rounds[-1].descriptors <= rounds[0].descriptors
