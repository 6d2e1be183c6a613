"""Each bias of xformers, made from its `attn_bias` module or attnhub's, for 5 queries and 7 keys."""

Q_LENGTHS, K_LENGTHS = [2, 3], [3, 4]


def _blocks(module):
    return module.BlockDiagonalMask.from_seqlens(Q_LENGTHS, K_LENGTHS)


# A function that makes the bias, and the keys that each query sees.
BIASES = {
    "top left": (lambda m: m.LowerTriangularMask(), "0 01 012 0123 01234"),
    "bottom right": (lambda m: m.LowerTriangularFromBottomRightMask(), "012 0123 01234 012345 0123456"),
    "causal local": (lambda m: m.LowerTriangularFromBottomRightMask().make_local_attention(2), "12 23 34 45 56"),
    "local": (lambda m: m.LocalAttentionFromBottomRightMask(2, 1), "0123 1234 2345 3456 456"),
    "blocks": (_blocks, "012 012 3456 3456 3456"),
    "blocks, top left": (lambda m: _blocks(m).make_causal(), "0 01 3 34 345"),
    "blocks, bottom right": (lambda m: _blocks(m).make_causal_from_bottomright(), "01 012 34 345 3456"),
    "blocks, local": (lambda m: _blocks(m).make_local_attention(2), "0 01 3 34 45"),
    "blocks, local, bottom right": (lambda m: _blocks(m).make_local_attention_from_bottomright(2), "01 12 34 45 56"),
}
