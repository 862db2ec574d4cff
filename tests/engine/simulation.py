"""A worker that knows only what the plans say, and checks every read of its cache."""

from hashlib import sha256

from tailrace.protocol import Logprobs, StepResult, Verdict

STOP = 0


def next_token(history):
    """Often a repeat, so that n-grams find something."""
    return history[-2:][0] if hash(history) % 3 else hash(history) % 13


def expected_tokens(seq):
    tokens = seq.tokens[: seq.prompt_len]
    for _ in range(seq.max_tokens):
        tokens.append(next_token((*seq.source, *tokens)))
        if tokens[-1] == STOP:
            break
    return tokens


class Worker:
    """Each cache slot holds its group and the whole history that it stands for, so a block that is
    stale, unwritten or wrongly shared shows as soon as it is read."""

    def __init__(self, groups, block_size, rng, has_head=False):
        self.groups, self.block_size, self.rng = groups, block_size, rng
        self.slots, self.sequences = {}, {}
        self.head_slots = {} if has_head else None
        self.accepted = {}  # by seq_index, in the last step
        self.replayed = {}  # the same, in the sequence's own last step
        self.pixels = {}  # by seq_index, then by an image's start

    def run(self, plan, salts):
        for admission in plan.admissions:
            self.sequences[admission.seq_index] = admission, admission.tokens[:], {}
            self.replayed[admission.seq_index], self.pixels[admission.seq_index] = 0, {}
            assert not any(image.pixels for image in admission.images)
        self.see(plan)
        for seq_index, group, first, blocks in plan.new_blocks:
            table = self.sequences[seq_index][2]
            table |= {(group, index): block for index, block in enumerate(blocks, first)}
        starts, counts, drafted = plan.starts[:], plan.counts[:], {}
        for chunk in plan.after_drafts:
            starts[chunk] += self.accepted[plan.seq_indices[chunk]]
        for index, drafts in plan.drafts.items():
            chunk = plan.sampled[index]
            end = starts[chunk] + counts[chunk]
            drafted[index] = self.draft(plan.seq_indices[chunk], end, drafts)
            counts[chunk] += drafted[index]
        chunks = list(zip(plan.seq_indices, salts, starts, counts, strict=True))
        for source, target in plan.state_copies:
            assert all(a == b or a not in target for a, b in zip(source, target, strict=True))
            self.write_state(target, self.read_state(source))
        self.attend(plan, chunks)
        if self.groups[-1].kind == "state":
            self.recur(plan, chunks)

        result, self.accepted = StepResult([]), {}
        for chunk in plan.scored:
            prompt_len = self.sequences[plan.seq_indices[chunk]][0].prompt_len
            end = min(starts[chunk] + counts[chunk] + 1, prompt_len)
            result.prompt_logprobs.append(
                [Logprobs(position, [], []) for position in range(starts[chunk] + 1, end)]
            )
        for index, chunk in enumerate(plan.sampled):
            seq_index, end = plan.seq_indices[chunk], starts[chunk] + plan.counts[chunk]
            first, *further = self.sample(seq_index, end, drafted.get(index, 0))
            result.tokens.append(first)
            self.accepted[seq_index] = self.replayed[seq_index] = len(further)
            if drafted.get(index):
                result.verdicts[index] = Verdict(drafted[index], further, [None] * len(further))
        if self.head_slots is not None:
            self.feed_head(chunks)
        return result

    def see(self, plan):
        """A plan brings the pixels that its chunks lack, and no others."""
        lacked = set()
        for seq_index, start, count in zip(plan.seq_indices, plan.starts, plan.counts, strict=True):
            held, end = self.pixels[seq_index], start + count
            for image in self.sequences[seq_index][0].images:
                assert not (image.bidirectional and image.start < end < image.end)
                if image.start < end and start < image.end and image.start not in held:
                    lacked.add(image.digest)
                    held[image.start] = plan.pixels[image.digest]
                    assert sha256(held[image.start]).digest() == image.digest
        assert lacked == set(plan.pixels)

    def feed_head(self, chunks):
        """A head's slot stands for the next token too. After a rejected draft it holds rubbish."""
        read = []
        for seq_index, salt, start, count in chunks:
            _, tokens, table = self.sequences[seq_index]
            for at in range(start + count):
                slot = table[0, at // self.block_size], at % self.block_size
                content = (salt, tokens[: at + 2]) if at + 1 < len(tokens) else None
                read.append((slot, content))
                if at >= start:
                    self.head_slots[slot] = content
        assert all(self.head_slots[slot] == content for slot, content in read)

    def attend(self, plan, chunks):
        admitted, written, read = {a.seq_index for a in plan.admissions}, [], []
        for seq_index, salt, start, count in chunks:
            admission, tokens, table = self.sequences[seq_index]
            source = tuple(admission.source)
            for number, group in enumerate(self.groups):
                if group.kind == "state":
                    continue
                first = max(start - group.window + 1, 0) if group.window else 0
                crosses = group.kind == "cross"
                for at in range(len(source)) if crosses else range(first, start + count):
                    slot = table[number, at // self.block_size], at % self.block_size
                    seen = [(i.start, i.digest) for i in admission.images if i.start <= at]
                    history = at if crosses else (salt, tuple(tokens[: at + 1]), seen)
                    read.append((slot, (number, source, history)))
                    if seq_index in admitted if crosses else at >= start:
                        written.append(read[-1])
        assert len(dict(written)) == len(written), "two tokens share a slot"
        self.slots |= written
        assert all(self.slots[slot] == content for slot, content in read)

    def recur(self, plan, chunks):
        """A state holds its tokens up to the drafts. Accepted ones enter it a step later."""
        for (seq_index, salt, start, _), own in zip(chunks, plan.counts, strict=True):
            admission, tokens, _ = self.sequences[seq_index]
            replayed = self.replayed[seq_index]
            if start:
                assert self.read_state(admission.state) == (salt, tokens[: start - replayed])
            self.write_state(admission.state, (salt, tokens[: start + own]))
            self.replayed[seq_index] = 0

    def read_state(self, blocks):
        cells = [self.slots[block, at] for block in blocks for at in range(self.block_size)]
        content = cells[0][1]
        assert cells == [(at // self.block_size, content) for at in range(len(cells))]
        return content

    def write_state(self, blocks, content):
        for index, block in enumerate(blocks):
            self.slots |= {(block, at): (index, content) for at in range(self.block_size)}

    def draft(self, seq_index, length, drafts):
        """Like the real one, it may draft nothing. A draft model is right three times in four."""
        if self.rng.random() < 0.1:
            return 0
        tokens = self.sequences[seq_index][1]
        assert len(tokens) == length
        for depth in range(drafts.count):
            modelled = next_token(tuple(tokens)) + (self.rng.random() < 0.25)
            tokens.append(drafts.guessed(length)[depth] if drafts.guess else modelled)
        return drafts.count

    def sample(self, seq_index, length, drafted):
        admission, tokens, _ = self.sequences[seq_index]
        drafts, tokens[length:] = tokens[length : length + drafted], []
        for draft in [*drafts, None]:
            tokens.append(next_token((*admission.source, *tokens)))
            if tokens[-1] != draft:
                return tokens[length:]
