"""Judges every sample by its own tokens: a `sim` engine's logprobs name the weights behind them."""

from collections import Counter

from rollpool.engine.sim.tokens import made_by
from tests.support.models import EOS


class Audit:
    def __init__(self):
        self.counts = Counter()
        self.problems = []  # each is its kind, such as "lost", and what happened
        self.weights = {}  # fingerprints, by job and revision

    def problem(self, kind, what):
        self.problems.append((kind, what))

    def check_group(self, name, job_id, prompt, sequences, n, max_tokens, revisions):
        """The sequences of one prompt. `revisions` are those that their tokens may come from."""
        if [sequence.index for sequence in sequences] != list(range(n)):
            self.problem("lost", f"{name} has {len(sequences)} sequences of {n}")
        if len({sequence.token_ids.tobytes() for sequence in sequences}) < len(sequences):
            self.problem("doubled", f"{name} has the same sequence twice")
        for sequence in sequences:
            where = f"sequence {sequence.index} of {name}"
            self._check_end(where, sequence, max_tokens)
            self._check_labels(where, job_id, prompt, sequence, revisions)
            self.counts["samples"] += 1
            self.counts["tokens"] += len(sequence.token_ids)
            self.counts["samples continued on other weights"] += len(sequence.spans) > 1

    def check_same(self, first, again):
        self.counts["results fetched again"] += 1
        if _content(first) != _content(again):
            self.problem("doubled", f"{first.request_id} has had two different results")

    def _check_end(self, where, sequence, max_tokens):
        ids, reason = sequence.token_ids.tolist(), sequence.finish_reason
        ended = {"stop": ids[-1:] == [EOS], "length": len(ids) == max_tokens}
        if not ended.get(reason) or len(ids) > max_tokens or EOS in ids[:-1]:
            self.problem("lost", f"{where} ends with {reason!r} after {len(ids)} tokens")

    def _check_labels(self, where, job_id, prompt, sequence, revisions):
        """A logprob also depends on its position, so a token that is lost or doubled shows too."""
        ids, logprobs, checked = sequence.token_ids.tolist(), sequence.logprobs.tolist(), 0
        for span in sequence.spans:
            start, end = span.start, span.end
            if start != checked or span.revision not in revisions:
                return self.problem("mislabelled", f"{where} has the spans {sequence.spans}")
            weights = self.weights[job_id, span.revision]
            if not all(made_by(weights, prompt + ids[:start], ids[start:end], logprobs[start:end])):
                return self.problem("mislabelled", f"{where}: {span} has other weights' tokens")
            checked = end
        if checked != len(ids):
            self.problem("mislabelled", f"{where} has tokens under no span")
        return None


def _content(result):
    return result.revision, [
        (each.token_ids.tolist(), each.logprobs.tolist(), each.spans, each.finish_reason)
        for each in result.sequences
    ]
