"""The modules of a sentence-transformers model, in standard operators."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from inlay.load.models.sentence_modules import Activation, PoolingMode

if TYPE_CHECKING:
    from inlay.graph.expressions import Expr


def pooled_in_graph(tokens: Expr, positions: Expr, mode: PoolingMode) -> Expr:
    match mode:
        case "cls":
            return tokens[0]
        case "lasttoken":
            return tokens[-1]
        case "max":
            return tokens.max(0)
        case "weightedmean":
            weights = (positions + 1).astype(np.float64)
            return weights @ tokens / weights.sum()
        case "mean":
            return tokens.mean(0)
        case "mean_sqrt_len_tokens":
            return tokens.sum(0) / positions.size(0).astype(np.float64).op("Sqrt")


def activated_in_graph(vector: Expr, activation: Activation) -> Expr:
    match activation:
        case "Identity":
            return vector
        case "Tanh" | "Sigmoid":
            return vector.op(activation)
        case "ReLU":
            return vector.at_least(0)
        case "GELU":
            return vector.op("Gelu")
        case "SiLU":
            return vector * vector.op("Sigmoid")
