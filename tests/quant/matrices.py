"""Random quantized matrices, and the checks that every back end's matmuls must pass."""

import torch

from tailrace.ops.quantized import BITS, Quantized, code_values

KINDS = list(BITS)
LAYOUTS = {
    "groups": {"inputs": 1152, "size": 64},
    "short-group": {"inputs": 200, "size": 128},
    "act-order": {"inputs": 320, "size": 32, "shuffled": True},
    "whole-rows": {"inputs": 256, "size": 256},
}


def random_matrix(kind, outputs, inputs, size, device="cpu", shuffled=False, rounds_inputs=False):
    def integers(*shape):
        return torch.randint(2 ** BITS[kind], shape, dtype=torch.uint8, device=device)

    codes, zeros = integers(outputs, inputs), integers(outputs, -(-inputs // size))
    if kind == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    if "int" not in kind:
        zeros.zero_()
    columns = (torch.randperm if shuffled else torch.arange)(inputs, device=device)
    largest = code_values(kind, device).nan_to_num().max()
    scales = (torch.rand(zeros.shape, device=device) + 0.5) / largest / 4
    return Quantized(kind, codes, scales, zeros, columns // size, rounds_inputs)


def relative_error(got, wanted):
    return ((got.float() - wanted).norm(dim=1) / wanted.norm(dim=1)).max()
