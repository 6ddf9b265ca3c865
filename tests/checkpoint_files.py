"""Writing checkpoints in fp8 and GGUF, each with the plain values that it stands for."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

FP8 = torch.float8_e4m3fn
PACKINGS = ["fp8", "scale_weight", "weight_scale", "scale by row", "Q8_0", "Q4_K"]


def write_packed(path, state, packing, architecture="flux"):
    """Pack every matrix. Return the file, and the unpacked state dict in fp32."""
    if packing.startswith("Q"):
        return write_gguf(path.with_suffix(".gguf"), state, packing, architecture)
    stored, values = {}, {}
    for key, tensor in state.items():
        stored[key] = values[key] = tensor.clone()
        if tensor.ndim < 2 or not key.endswith(".weight"):
            continue
        scale = torch.ones(())
        if packing == "scale by row":
            scale = tensor.abs().amax(list(range(1, tensor.ndim)), keepdim=True) / 448
        elif packing != "fp8":
            scale = tensor.abs().max() / 448
        stored[key] = (tensor / scale).to(FP8)
        values[key] = stored[key].float() * scale
        layer = key.removesuffix("weight")
        if packing == "scale_weight":
            stored |= {f"{layer}scale_weight": scale, f"{layer}scale_input": torch.ones(())}
            stored["scaled_fp8"] = torch.zeros(2).to(FP8)
        elif packing != "fp8":
            remark = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
            stored |= {f"{layer}weight_scale": scale, f"{layer}comfy_quant": remark}
    save_file(stored, file := path.with_suffix(".safetensors"))
    return file, values


def write_gguf(file, state, packing, architecture, reshapes=True):
    """As ComfyUI's converter, it reshapes a tensor whose rows are no whole blocks."""
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[packing]
    block, _ = gguf.GGML_QUANT_SIZES[kind]
    writer, values = gguf.GGUFWriter(file, architecture), {}
    writer.add_array("tokenizer.ggml.tokens", ["a", "b"])
    for key, tensor in state.items():
        if tensor.ndim < 2 or (tensor.numel() if reshapes else tensor.shape[-1]) % block:
            values[key] = tensor.clone()
            writer.add_tensor(key, tensor.numpy())
            continue
        if tensor.shape[-1] % block:
            writer.add_array(f"comfy.gguf.orig_shape.{key}", list(tensor.shape))
        rows = tensor.reshape(-1, block) if tensor.shape[-1] % block else tensor
        data = _quantise(gguf, rows.numpy(), kind)
        values[key] = torch.from_numpy(gguf.dequantize(data, kind)).reshape(tensor.shape)
        writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file, values


def _quantise(gguf, rows, kind):
    """The package cannot write K-quants. Any bytes are valid ones, after two small fp16 scales."""
    if kind.name != "Q4_K":
        return gguf.quantize(rows, kind)
    blocks = np.random.default_rng(rows.size).integers(0, 256, (rows.size // 256, 144), np.uint8)
    blocks[:, :4] = np.array([2e-4, 1.5e-3], np.float16).view(np.uint8)
    return blocks.reshape(*rows.shape[:-1], -1)


def write_sparse(file, tensors):
    """A safetensors file of zeros that takes no room, from each tensor's type and shape."""
    header, end = {}, 0
    for key, (kind, shape) in tensors.items():
        size = int(np.prod(shape)) * {"F32": 4, "BF16": 2, "F16": 2}.get(kind, 1)
        header[key] = {
            "dtype": kind,
            "shape": list(shape),
            "data_offsets": [end, end := end + size],
        }
    text = json.dumps(header).encode()
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        stream.truncate(8 + len(text) + end)
    return file
