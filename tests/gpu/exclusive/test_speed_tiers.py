"""Benchmarks of restores at Qwen3-8B's shape, into a full pool, so that each also saves as much."""

import time
from importlib.util import find_spec
from itertools import count
from statistics import mean, median

import pytest
import torch

from kvgrove.protocol import Configure, EngineSettings, Flush, Sampling, Submit, TierTerms
from kvgrove.worker.loading import load_engine
from kvgrove_radix.rules import Rules
from tests.gpu.trial import LONG, PAGE_TOKENS, SERVING_DTYPE, random_prompt
from tests.kernels.backends import DEVICE, ON_GPU

pytestmark = LONG

TOKENS, BYSTANDER_TOKENS, TIER_GB = (4001, 160, 2) if ON_GPU else (49, 16, 0.01)
SETTLING_STEPS = 10 if ON_GPU else 2
BYSTANDER = 0


class Bench:
    """The pool has room for one prompt and a bystander. Each tenant has one prompt."""

    def __init__(self, folder, disk_folder, monkeypatch):
        monkeypatch.setattr("kvgrove.kernels.page_transfers.STAGING_SHARE", 1)  # as in a full GPU
        settings = EngineSettings(
            model_folder=str(folder),
            device=str(DEVICE),
            kernels="triton",
            dtype=SERVING_DTYPE,
            enable_speculation=False,
            kv_cache_tokens=TOKENS + 3 * PAGE_TOKENS + BYSTANDER_TOKENS,
            max_num_seqs=2,
            max_session_wait_seconds=0,
            host_cache_gb=TIER_GB,
            disk_cache_gb=TIER_GB if find_spec("cryptography") else 0,
            disk_cache_folder=str(disk_folder),
        )
        self.engine = load_engine(settings)
        self.engine.answer(Configure(0, Rules(), {"persists": TierTerms(key=b"k" * 32)}))
        self.tiers = self.engine.tiers
        monkeypatch.setattr(self.tiers.restorer, "_is_faster", lambda *_: True)
        self.gaps = []  # between the bystander's tokens
        self._ids = count(BYSTANDER + 1)
        self._token_at = 0.0

    def first_token(self, tenant):
        """The seconds until it comes, and the output."""
        sequence_id, prompt = next(self._ids), random_prompt(ord(tenant[0]), TOKENS)
        sampling = Sampling(max_tokens=1, temperature=0, top_logprobs=1)
        started_at = time.perf_counter()
        self.engine.submit(Submit(sequence_id, tenant, prompt, sampling))
        while True:
            for output in self.step():
                if output.sequence_id == sequence_id:
                    return time.perf_counter() - started_at, output

    def step(self):
        outputs = self.engine.step()
        if any(each.sequence_id == BYSTANDER for each in outputs):
            now = time.perf_counter()
            self.gaps.append(now - self._token_at)
            self._token_at = now
        return outputs

    def restore(self, tenant, cold):
        seconds, output = self.first_token(tenant)
        assert output.finish.cached_tokens == TOKENS - 1
        logprob, expected = (each.logprobs[0].chosen.logprob for each in (output, cold))
        assert logprob == pytest.approx(expected, abs=0.25)
        return seconds

    def settle(self):
        while self.engine.has_work:
            self.step()
        self.engine.answer(Flush(0, 60))
        if ON_GPU:
            torch.cuda.synchronize()


def test_restores(report, large_model, tmp_path, monkeypatch):
    bench, tenants = Bench(large_model, tmp_path / "disk", monkeypatch), ("a", "b", "persists")
    computed = {tenant: bench.first_token(tenant) for tenant in tenants}
    compute_seconds = min(seconds for seconds, _ in computed.values())
    megabytes = TOKENS // PAGE_TOKENS * bench.engine.info.page_bytes / 1e6

    def restore(tenant):
        seconds = bench.restore(tenant, computed[tenant][1])
        bench.tiers.host.erase(tenant)  # so that the next restore has to save it again
        return seconds

    def report_restore(tier, seconds, target=None):
        name = f"First token after restoring {TOKENS - 1:,} tokens ({megabytes:,.0f} MB) {tier}"
        figures = f"{seconds * 1e3:.1f} ms against {compute_seconds * 1e3:.1f} to compute them"
        report(name, figures, compute_seconds / seconds, target)

    taken = []
    for tenant in "abab":
        bench.settle()
        taken.append(restore(tenant))
    report_restore("from host memory", median(taken), 3)

    sampling = Sampling(max_tokens=BYSTANDER_TOKENS, temperature=0, ignore_eos=True)
    bench.engine.submit(Submit(BYSTANDER, "bystander", [5], sampling))
    alone, beside, taken = [], [], []
    for tenant in "abab" if ON_GPU else "a":
        for _ in range(SETTLING_STEPS):
            bench.step()
        alone += bench.gaps[-SETTLING_STEPS // 2 :]
        bench.gaps.clear()
        taken.append(restore(tenant))
        beside += bench.gaps
    bench.engine.cancel(BYSTANDER)
    report_restore("from host memory, beside a decode", median(taken))
    figures = (
        f"{mean(beside) * 1e3:.2f} ms on average and {max(beside) * 1e3:.2f} at most, against "
        f"{median(alone) * 1e3:.2f} alone"
    )
    report("Decode step beside those restores", figures, mean(beside) / median(alone))

    if bench.tiers.disk is None:
        pytest.skip("NOT CHECKED: the disk tier needs the cryptography package")
    bench.settle()
    bench.tiers.host.erase("persists")
    report_restore("from disk, in the page cache", restore("persists"))
