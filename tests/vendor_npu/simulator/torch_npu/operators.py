"""torch-npu's operators as documented, with the constraints that its meta kernels do not check."""

import torch

from torch_npu.contracts import require, stand_in
from torch_npu.device import SOC

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
DTYPE_CODES = {1: torch.int8, 5: torch.float16, 6: torch.float32, 15: torch.bfloat16}
E8M0, E2M1 = 293, 296


def attend(q, k, v, scale, hidden=None):
    """On [B, N, S, D], in float64. A row with nothing to see gives zeros."""
    require(q.shape[1] % k.shape[1] == 0 and q.numel() and k.numel(), "heads must divide, and nothing be empty")
    k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q.double() @ k.mT * scale
    if hidden is None:
        return scores.softmax(-1) @ v
    return scores.masked_fill(hidden, -1e300).softmax(-1).masked_fill(hidden, 0) @ v


def unpack_fp4(packed):
    """Along the last dimension."""
    codes = torch.stack((packed % 16, packed // 16), -1).flatten(-2).long()
    return torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)[codes % 8] * (1 - 2 * (codes // 8))


def apply_mx(values, scales, axis):
    """`scales` are as `npu_dynamic_mx_quant` leaves them for that axis."""
    require(SOC >= 260, "MX formats need a 950")
    axis %= values.ndim
    wanted = [*values.shape, 2]
    wanted[axis] = -(-values.shape[axis] // 64)
    require(list(scales.shape) == wanted and scales.dtype == torch.uint8, f"MX scales must be uint8 {wanted}")
    blocks = scales.movedim(-1, axis + 1).flatten(axis, axis + 1).double()
    return values.double() * torch.exp2(blocks - 127).repeat_interleave(32, axis).narrow(axis, 0, values.shape[axis])


@stand_in("npu")
def npu_rms_norm(a):
    x = a.self
    require(2 <= x.ndim <= 8 and x.dtype in FLOATS, "x has 2 to 8 dimensions of floats")
    require(a.gamma.shape == x.shape[-1:] and a.gamma.dtype in (x.dtype, torch.float32), "gamma must match x")
    rstd = (x.float().square().mean(-1, keepdim=True) + a.epsilon).rsqrt()
    return (x * rstd * a.gamma).to(x.dtype), rstd


@stand_in("npu")
def npu_swiglu(a):
    require(a.self.dtype in FLOATS and a.self.shape[a.dim] % 2 == 0, "an even number of floats")
    gate, value = a.self.float().chunk(2, a.dim)
    return (gate * gate.sigmoid() * value).to(a.self.dtype)


@stand_in("npu")
def npu_fusion_attention(a):
    require(a.input_layout == "BNSD", "only BNSD is simulated")
    (batch, heads, rows, width), keys, mask = a.query.shape, a.key.shape[2], a.atten_mask
    require(a.head_num == heads <= 256 and width <= 768, "head_num counts up to 256 query heads of up to 768")
    require(a.query.dtype == a.key.dtype == a.value.dtype in FLOATS, "one float dtype")
    hidden = None
    if mask is not None:  # Without a mask, the mode is ignored.
        require(mask.dtype in (torch.bool, torch.uint8), "the mask is bool or uint8")
        if a.sparse_mode in (2, 3):
            require(torch.equal(mask.bool(), torch.ones(2048, 2048, dtype=torch.bool).triu(1)), "the 2048 triangle")
            hidden = torch.ones(rows, keys, dtype=torch.bool).triu(1 + (keys - rows) * (a.sparse_mode == 3))
        else:
            leading = ((), (1, 1), (batch, 1), (batch, heads))
            require(mask.shape in [(*each, rows, keys) for each in leading], "the mask's shape")
            hidden = mask.bool()
            require(a.inner_precise == 2 or not hidden.all(-1).any(), "fully masked rows need inner_precise=2")
    statistics = torch.zeros(batch, heads, rows, 8)
    output = attend(a.query, a.key, a.value, a.scale, hidden).to(a.query.dtype)
    return output, statistics, statistics, a.query.new_empty(0), 0, 0, 0


def attend_blocks(a):
    require(a.q_input_layout == a.kv_input_layout == "BNSD", "TND needs the sequences' lengths")
    (batch, heads, rows, width), (_, kv_heads, keys, _), (tall, wide) = a.query.shape, a.key.shape, a.block_shape
    require(a.query.dtype in HALVES and width in (64, 128) and wide % 128 == 0, "dtype, head size or block shape")
    require(a.num_key_value_heads == kv_heads, "num_key_value_heads")
    mask = a.block_sparse_mask
    require(mask.dtype == torch.int8 and mask.shape == (batch, heads, -(-rows // tall), -(-keys // wide)), "the mask")
    require(mask.any(-1).all(), "an empty row of blocks crashes")
    kept = mask.bool().repeat_interleave(tall, 2).repeat_interleave(wide, 3)[:, :, :rows, :keys]
    return attend(a.query, a.key, a.value, a.scale_value, ~kept).to(a.query.dtype), torch.zeros(batch, heads, rows, 1)


@stand_in("npu")
def npu_block_sparse_attention(a):
    require(SOC < 260, "only A2 and A3 have it")
    return attend_blocks(a)


def attend_quantised(a):
    require(a.query.dtype == a.key.dtype == a.value.dtype == torch.float8_e4m3fn, "only e4m3 is simulated")
    operands, scales = (a.query, a.key, a.value), (a.dequant_scale_query, a.dequant_scale_key, a.dequant_scale_value)
    modes = (a.input_layout, a.query_quant_mode, a.key_quant_mode, a.value_quant_mode)
    require(
        (a.num_query_heads, a.num_key_value_heads or a.num_query_heads) == (a.query.shape[1], a.key.shape[1]), "heads"
    )
    if modes == ("BNSD", 7, 7, 7):
        wide = []
        for values, scale, rows in zip(operands, scales, (128, 256, 256), strict=True):
            require(scale.shape == (*values.shape[:2], -(-values.shape[2] // rows), 1), "a scale for each block")
            wide.append(values.double() * scale.repeat_interleave(rows, 2)[:, :, : values.shape[2]])
        output = attend(*wide, a.softmax_scale)
    else:
        require(modes == ("TND", 6, 6, 8), f"unknown layout and quantisation modes {modes}")
        require(a.dequant_scale_query_dtype == a.dequant_scale_key_dtype == a.dequant_scale_value_dtype == E8M0, "E8M0")
        ends = (a.actual_seq_qlen, a.actual_seq_kvlen, a.actual_seq_kvlen)
        joined = [apply_mx(*each).transpose(0, 1)[None] for each in zip(operands, scales, (2, 2, 0), strict=True)]
        items = zip(
            *(each.tensor_split(list(cuts[:-1]), 2) for each, cuts in zip(joined, ends, strict=True)), strict=True
        )
        output = torch.cat([attend(*item, a.softmax_scale) for item in items], 2)[0].transpose(0, 1)
    return output.to(DTYPE_CODES.get(a.out_dtype, a.out_dtype) or torch.float16), torch.empty(0)


stand_in("npu", "npu_fused_infer_attention_score_v2")(attend_quantised)


@stand_in("npu")
def npu_dynamic_quant(a):
    require(a.input.dtype in HALVES and a.input.ndim >= 2, "fp16 or bf16, in 2 or more dimensions")
    scale = a.input.float().abs().amax(-1) / 127
    return (a.input / scale[..., None]).round().to(torch.int8), scale


def _scaled_product(x, weight, x_scale, weight_scale, *, is_mx):
    require(max(x.shape[1], weight.shape[1]) < 65536 and x.shape[1] == len(weight), "inner sizes")
    if is_mx:
        return apply_mx(x, x_scale, 1) @ apply_mx(weight, weight_scale, 0)
    require(x_scale.shape == x.shape[:1] and x_scale.dtype == torch.float32, "an fp32 scale for each row")
    require(weight_scale.shape in ((1,), weight.shape[1:]), "a scale for each column")
    return x.double() @ weight.double() * x_scale[:, None] * weight_scale


@stand_in("npu")
def npu_quant_matmul(a):
    x, weight, is_mx = a.x1, a.x2, a.scale_dtype == E8M0
    require(x.dtype == weight.dtype and (x.dtype == torch.uint8) == (a.x1_dtype == a.x2_dtype == E2M1), "dtypes")
    require(is_mx == (a.pertoken_scale_dtype == E8M0) == (a.group_sizes == [1, 1, 32]), "MX needs all three")
    require(not is_mx or (weight.mT.is_contiguous() and a.scale.transpose(0, 1).is_contiguous()), "transposed views")
    if a.x1_dtype == E2M1:
        x, weight = unpack_fp4(x), unpack_fp4(weight.mT).mT
    return _scaled_product(x, weight, a.pertoken_scale, a.scale, is_mx=is_mx).to(DTYPE_CODES[a.output_dtype or 1])


@stand_in("npu")
def npu_grouped_matmul(a):
    [x], [weight], counts = a.x, a.weight, a.group_list
    require(a.split_item in (2, 3) and a.group_type == 0, "one output, split by rows")
    require(counts.dtype == torch.int64 and len(counts) == len(weight) <= 1024, "an int64 for each group")
    require(x.is_contiguous() and x.shape[1] == weight.shape[1], "x is [M, K], and the weight [G, K, N]")
    ends = (counts.cumsum(0) if a.group_list_type else counts).tolist()
    require(ends == sorted(ends) and ends[-1] == len(x), "groups must cover x")
    rows = [slice(*each) for each in zip([0, *ends], ends, strict=False)]
    dtype, is_mx = DTYPE_CODES.get(a.output_dtype, x.dtype), a.scale_dtype == a.per_token_scale_dtype == E8M0
    if x.dtype in FLOATS:
        return [
            torch.cat([x[part].double() @ each.double() for part, each in zip(rows, weight, strict=True)]).to(dtype)
        ]
    [scales], [x_scale] = a.scale, a.per_token_scale
    pairs = ((torch.bfloat16, torch.bfloat16), (torch.float32, torch.float16))
    require(is_mx or (scales.dtype, dtype) in pairs, "bf16 scales give bf16, and fp32 scales fp16")
    groups = zip(rows, weight, scales, strict=True)
    return [torch.cat([_scaled_product(x[i], w, x_scale[i], scale, is_mx=is_mx) for i, w, scale in groups]).to(dtype)]
