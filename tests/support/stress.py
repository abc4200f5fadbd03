"""Many sessions against many short-lived threads, through the real provider."""

import gc
import random
import threading
from dataclasses import dataclass

import numpy as np
import psutil

import inlay
from inlay.runtime.power import MODES


@dataclass
class Round:
    runs: int
    wrong: int
    resident_bytes: int
    descriptors: int
    threads: int


def stress(bundle, samples, *, on, sessions, threads, runs, runs_a_thread=8, seed=0, patience=120):
    """Yields a Round each time that a batch of threads has come and gone. One session is replaced in each."""
    with inlay.Session(bundle, on=on) as alone:
        serial = [alone.run(sample) for sample in samples]
    pool = [inlay.Session(bundle, on=on, idle_power="power_saver") for _ in range(sessions)]
    dice, done, process = random.Random(seed), 0, psutil.Process()

    def work(dice, verdicts):
        for _ in range(runs_a_thread):
            index = dice.randrange(len(samples))
            request = {"power": dice.choice((None, *MODES)), "rpc_latency": dice.choice((None, None, None, 50, 500))}
            outputs = dice.choice(pool).run(samples[index], **request)
            verdicts.append(all(np.array_equal(outputs[name], array) for name, array in serial[index].items()))

    while done < runs:
        verdicts = []
        batch = [
            threading.Thread(target=work, args=(random.Random(dice.random()), verdicts), daemon=True)
            for _ in range(threads)
        ]
        for thread in batch:
            thread.start()
        for thread in batch:
            thread.join(patience)
            if thread.is_alive():
                raise TimeoutError("a thread hangs")
        if unsettled := [each.power for each in pool if (each.power.mode, each.power.wishes) != ("power_saver", ())]:
            raise AssertionError(f"a session did not fall back: {unsettled[0]}")
        pool.pop(0).close()
        pool.append(inlay.Session(bundle, on=on, idle_power="power_saver"))
        done += threads * runs_a_thread
        gc.collect()
        handles = process.num_fds() if psutil.POSIX else process.num_handles()
        yield Round(
            done, threads * runs_a_thread - sum(verdicts), process.memory_info().rss, handles, process.num_threads()
        )
    for session in pool:
        session.close()
