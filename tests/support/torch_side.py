"""What other people's programs make of a checkpoint. It runs in a Python that has the `interop` extra.

logits FOLDER TOKENS OUT    the float32 logits of `transformers`, with the weights as it reads them
compress FOLDER PRESET OUT  the model as `compressed-tensors` quantizes and writes it
"""

if __name__ == "__main__":
    import functools
    import sys

    import numpy as np
    import torch
    from transformers import AutoModelForCausalLM

    command, folder, argument, out = sys.argv[1:]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()

    if command == "logits":
        from compressed_tensors.compressors.nvfp4 import base

        # It would unpack NVFP4 to bf16 whatever the model's dtype, which would blur the comparison.
        base.unpack_fp4_from_uint8 = functools.partial(base.unpack_fp4_from_uint8, dtype=torch.float32)
        tokens = torch.from_numpy(np.load(argument))
        with torch.no_grad():
            model(tokens)  # compressed-tensors unpacks its weights at the first call.
            for module in model.modules():
                module.quantization_enabled = False  # Only the weights are compared, so the inputs are not rounded.
            np.save(out, model(tokens).logits.float().numpy())
    else:
        from compressed_tensors import ModelCompressor
        from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        apply_quantization_config(model, QuantizationConfig(config_groups={argument: ["Linear"]}, ignore=["lm_head"]))
        for module in model.modules():
            if hasattr(module, "weight_scale"):  # Calibration is another library's job.
                (outputs, inputs), scales = module.weight.shape, torch.atleast_2d(module.weight_scale)
                tiles = module.weight.data.reshape(len(scales), outputs // len(scales), scales.shape[1], -1)
                bounds, whole = (tiles.amin((1, 3)), tiles.amax((1, 3))), None
                if hasattr(module, "weight_global_scale"):
                    module.weight_global_scale.data = whole = generate_gparam(tiles.min(), tiles.max())
                    module.input_global_scale.data.fill_(20)
                scale, _ = calculate_qparams(*bounds, module.quantization_scheme.weights, whole)
                module.weight_scale.data = scale.reshape(module.weight_scale.shape)
            if hasattr(module, "input_scale"):
                module.input_scale.data.fill_(0.05)
        format = "nvfp4-pack-quantized" if argument == "NVFP4" else "float-quantized"
        compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
        compressor.compress_model(model)
        model.save_pretrained(out)
        compressor.update_config(out)
