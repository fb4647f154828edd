"""Tiny random models of timm, torchvision, diffusers and sentence-transformers, and speech models.

Each builder gives a model in the mode that it is tested in, and its arguments. As a script, it prints each verdict.
"""

import copy
import functools
import sys
import tempfile
import warnings
from collections.abc import Mapping

import torch
import transformers
from conformance.architectures import tiny_config

import thunder

BUILDERS = {}


def register(library, build, variants):
    for name, options in variants.items():
        BUILDERS[f"{library}.{name}"] = functools.partial(build, name, **options)


def images(size):
    return torch.randn(2, 3, size, size, dtype=torch.float64)


def timm_model(name, size=64, **options):
    import timm

    return timm.create_model(name, num_classes=5, **options).double().train(), (images(size),), {}


SMALL_VIT = {"img_size": 64, "depth": 2, "embed_dim": 48, "num_heads": 2}
STAGES = {"depths": (1, 1, 2, 1)}
register("timm", timm_model, {
    **{name: {} for name in (
        "resnet10t", "seresnext26d_32x4d", "ecaresnet26t", "resnest14d", "skresnet18", "resnetblur18", "regnety_002",
        "test_efficientnet", "test_efficientnet_evos", "tf_efficientnet_lite0", "mobilenetv3_small_050", "test_nfnet",
        "mobilenetv4_conv_small", "test_convnext", "convnextv2_atto", "test_byobnet", "test_mambaout",
        "mobilevitv2_050", "edgenext_xx_small", "efficientvit_b0", "fastvit_t8", "repvit_m0_9", "focalnet_tiny_srf",
        "poolformerv2_s12", "pvt_v2_b0", "dla46_c",
    )},
    **dict.fromkeys((
        "vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224", "beit_base_patch16_224", "cait_xxs24_224",
        "vit_relpos_small_patch16_224", "xcit_nano_12_p16_224",
    ), SMALL_VIT),
    "eva02_tiny_patch14_224": {**SMALL_VIT, "img_size": 56, "size": 56},
    "convit_tiny": {**SMALL_VIT, "embed_dim": 12, "num_heads": 4},
    "mixer_s16_224": {"img_size": 64},
    "swin_tiny_patch4_window7_224": {"img_size": 64, "window_size": 4, **STAGES},
    "swinv2_tiny_window8_256": {"img_size": 64, "window_size": 4, **STAGES},
    "ghostnet_050": {"drop_rate": 0.0},
    "davit_tiny": STAGES,
    "maxvit_pico_rw_256": {"img_size": 64},
    "levit_128s": {"img_size": 64},
})  # fmt: skip


def torchvision_model(name, size=64, **options):
    import torchvision

    model = torchvision.models.get_model(name, weights=None, num_classes=5, **options)
    return model.double().eval(), (images(size),), {}


def detector(name, is_training):
    from torchvision.models import detection, mobilenet_v2
    from torchvision.ops import MultiScaleRoIAlign

    backbone = mobilenet_v2(width_mult=1.0).features[:5]
    backbone.out_channels = backbone[-1].out_channels
    anchors = detection.anchor_utils.AnchorGenerator(((16, 32),), ((1.0,),))
    sizes = {"num_classes": 3, "min_size": 64, "max_size": 96}
    regions = {
        **sizes,
        "rpn_anchor_generator": anchors,
        "box_roi_pool": MultiScaleRoIAlign(["0"], 3, 2),
        **dict.fromkeys(("rpn_post_nms_top_n_train", "rpn_post_nms_top_n_test"), 6),
    }
    pool = MultiScaleRoIAlign(["0"], 4, 2)
    one_anchor = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    model = {
        "FasterRCNN": lambda: detection.FasterRCNN(backbone, **regions),
        "MaskRCNN": lambda: detection.MaskRCNN(backbone, mask_roi_pool=pool, **regions),
        "KeypointRCNN": lambda: detection.KeypointRCNN(backbone, keypoint_roi_pool=pool, num_keypoints=2, **regions),
        "RetinaNet": lambda: detection.RetinaNet(backbone, anchor_generator=anchors, score_thresh=0.005, **sizes),
        "FCOS": lambda: detection.FCOS(backbone, anchor_generator=one_anchor, score_thresh=0.05, **sizes),
        "SSD": lambda: detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3),
    }[name.partition(" ")[0]]()
    pictures = [torch.rand(3, 64, width, dtype=torch.float64) for width in (64, 80)]
    target = {
        "boxes": torch.tensor([[4.0, 6, 30, 40], [20, 10, 60, 44]], dtype=torch.float64),
        "labels": torch.tensor([1, 2]),
        "keypoints": torch.tensor([[[10.0, 10, 1], [20, 30, 1]], [[30, 20, 1], [50, 40, 0]]]),
    }
    targets = [{**target, "masks": (torch.rand(2, *each.shape[1:]) > 0.5).byte()} for each in pictures]
    return model.double().train(is_training), (pictures, targets) if is_training else (pictures,), {}


register("torchvision", torchvision_model, {
    **{name: {} for name in ("resnet18", "shufflenet_v2_x0_5", "squeezenet1_1", "mnasnet0_5", "swin_v2_t")},
    "lraspp_mobilenet_v3_large": {"weights_backbone": None},
    "deeplabv3_mobilenet_v3_large": {"weights_backbone": None},
})  # fmt: skip
register("torchvision", detector, {
    f"{name}{mode}": {"is_training": bool(mode)}
    for name in ("FasterRCNN", "MaskRCNN", "KeypointRCNN", "RetinaNet", "FCOS", "SSD")
    for mode in ("", " in training")
})  # fmt: skip


def diffusers_model(name, inputs, **options):
    import diffusers

    return getattr(diffusers, name)(**options).eval(), (), inputs()


def noise(key, *shape, **others):
    """Inputs of a denoiser. A tuple among `others` is the shape of a random tensor."""
    shapes = {key: shape, **others}
    return lambda: {name: torch.randn(each) if type(each) is tuple else each for name, each in shapes.items()}


STEPS = {"timestep": torch.tensor([3, 500])}
TEXT = {**STEPS, "encoder_hidden_states": (2, 5, 16)}
FLOW = {**TEXT, "timestep": torch.tensor([0.003, 0.02])}  # which the model multiplies by 1,000
BLOCKS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
CROSS = {**BLOCKS, "cross_attention_dim": 16, "attention_head_dim": 2}
DOWN = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
CODEC = {**BLOCKS, "down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
HEADS = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8, "in_channels": 4}
register("diffusers", diffusers_model, {
    "UNet2DModel": {
        "inputs": noise("sample", 2, 3, 8, 8, timestep=7), **BLOCKS,
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    },
    "UNet2DConditionModel": {
        "inputs": noise("sample", 2, 4, 8, 8, **TEXT), **CROSS, **DOWN,
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    },
    "UNet3DConditionModel": {
        "inputs": noise("sample", 2, 4, 2, 8, 8, **TEXT), **CROSS,
        "down_block_types": ("CrossAttnDownBlock3D", "DownBlock3D"),
        "up_block_types": ("UpBlock3D", "CrossAttnUpBlock3D"),
    },
    "ControlNetModel": {
        "inputs": noise("sample", 2, 4, 8, 8, controlnet_cond=(2, 3, 16, 16), **TEXT), **CROSS, **DOWN,
        "conditioning_embedding_out_channels": (4, 8),
    },
    "AutoencoderKL": {"inputs": noise("sample", 2, 3, 8, 8), **CODEC},
    "VQModel": {"inputs": noise("sample", 2, 3, 8, 8), **CODEC},
    "AutoencoderTiny": {"inputs": noise("sample", 2, 3, 16, 16)},
    "DiTTransformer2DModel": {
        "inputs": noise("hidden_states", 2, 4, 8, 8, class_labels=torch.tensor([1, 2]), **STEPS), **HEADS,
        "sample_size": 8,
    },
    "PixArtTransformer2DModel": {
        "inputs": noise("hidden_states", 2, 4, 8, 8, **TEXT), **HEADS, "sample_size": 8, "cross_attention_dim": 16,
    },
    "SD3Transformer2DModel": {
        "inputs": noise("hidden_states", 2, 4, 8, 8, pooled_projections=(2, 8), **TEXT), **HEADS, "sample_size": 8,
        "joint_attention_dim": 16, "caption_projection_dim": 16, "pooled_projection_dim": 8,
    },
    "FluxTransformer2DModel": {
        "inputs": noise("hidden_states", 2, 6, 4, pooled_projections=(2, 8), img_ids=(6, 3), txt_ids=(5, 3), **FLOW),
        **HEADS, "num_single_layers": 1, "joint_attention_dim": 16, "pooled_projection_dim": 8,
        "axes_dims_rope": (2, 2, 4),
    },
    "CogVideoXTransformer3DModel": {
        "inputs": noise("hidden_states", 2, 1, 4, 8, 8, **TEXT), **HEADS, "time_embed_dim": 4, "text_embed_dim": 16,
        "sample_width": 8, "sample_height": 8, "sample_frames": 1, "max_text_seq_length": 5,
    },
    "WanTransformer3DModel": {
        "inputs": noise("hidden_states", 2, 4, 2, 4, 4, **TEXT), **HEADS, "text_dim": 16, "ffn_dim": 16,
    },
})  # fmt: skip


def sentence_model(name, encoder, pooling):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "sat", "down"]
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModel.from_config(tiny_config(encoder, {})).save_pretrained(folder)
        transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder)
        layers = [modules.Transformer(folder), modules.Pooling(32, pooling), modules.Dense(32, 8), modules.Normalize()]
    model = SentenceTransformer(modules=layers, device="cpu").eval()
    return model, (model.preprocess(["a cat sat down", "a cat"]),), {}


register("sentence_transformers", sentence_model, {
    f"{encoder} with {pooling}": {"encoder": encoder, "pooling": pooling}
    for encoder, pooling in (("bert", "mean"), ("mpnet", "cls"), ("distilbert", "max"), ("qwen3", "lasttoken"))
})  # fmt: skip


def speech_model(name, task, inputs, **options):
    model = getattr(transformers, f"AutoModel{task}").from_config(tiny_config(name, options))
    batch = {key: value.double() if value.is_floating_point() else value for key, value in inputs().items()}
    return model.double().train(), (), batch


def waves():
    mask = (torch.arange(400) < torch.tensor([[400], [320]])).long()
    return {
        "input_values": torch.randn(2, 400),
        "attention_mask": mask,
        "labels": torch.tensor([[3, 4, 5], [6, 7, -100]]),
    }


def spectra(*shape, key="input_features"):
    return lambda: {key: torch.randn(2, *shape), "labels": torch.randint(3, 50, (2, 4))}


CONVOLUTIONS = {
    "conv_dim": (8, 8), "conv_stride": (4, 3), "conv_kernel": (8, 4), "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2, "apply_spec_augment": False, "mask_time_prob": 0.0,
}  # fmt: skip
DECODER = {"task": "ForSpeechSeq2Seq", "decoder_start_token_id": 1}
register("speech", speech_model, {
    **{
        name: {"task": "ForCTC", "inputs": waves, **CONVOLUTIONS}
        for name in ("wav2vec2", "hubert", "wavlm", "data2vec-audio", "wav2vec2-conformer", "unispeech", "sew")
    },
    "wav2vec2-bert": {"task": "ForCTC", "inputs": spectra(12, 160), "apply_spec_augment": False},
    "whisper": {"inputs": spectra(80, 20), "max_source_positions": 10, **DECODER},
    "speech_to_text": {"inputs": spectra(20, 80), "conv_channels": 16, **DECODER},
    "moonshine": {"inputs": spectra(2000, key="input_values"), **DECODER},
    "audio-spectrogram-transformer": {
        "task": "", "inputs": noise("input_values", 2, 24, 16), "max_length": 24, "num_mel_bins": 16,
    },
    "encodec": {
        "task": "", "inputs": noise("input_values", 2, 1, 640), "num_filters": 4, "codebook_dim": 32,
        "codebook_size": 16, "target_bandwidths": [1.5],
    },
})  # fmt: skip


def tensors_in(value):
    if isinstance(value, (Mapping, list, tuple)):
        return [each for item in (value.values() if isinstance(value, Mapping) else value) for each in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _step(model, args, kwargs):
    torch.manual_seed(1)
    results = tensors_in(model(*copy.deepcopy(args), **kwargs))
    tracked = [result for result in results if result.requires_grad]
    if tracked:
        sum(result.sin().mean() for result in tracked if result.numel()).backward()
    return results, {name: parameter.grad for name, parameter in model.named_parameters()}, dict(model.named_buffers())


def compare_with_eager(name):
    """Check results, gradients and buffers against eager's, and return any fallbacks."""
    torch.manual_seed(0)
    model, args, kwargs = BUILDERS[name]()
    for module in model.modules():  # fused random numbers are not eager's
        if "Drop" in type(module).__name__:
            module.eval()
    jitted = thunder.jit(copy.deepcopy(model))
    torch.testing.assert_close(_step(jitted, args, kwargs), _step(model, args, kwargs), rtol=1e-4, atol=1e-4)
    return list(thunder.explain(jitted).fallbacks)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    for name in [name for name in BUILDERS if name.startswith(tuple(sys.argv[1:]) or "")]:
        try:
            verdict = "; ".join(compare_with_eager(name)) or "whole"
        except Exception as error:
            verdict = f"FAILED: {type(error).__name__}: {error}"
        print(f"| {name} | {' '.join(verdict.split())[:400]} |", flush=True)
