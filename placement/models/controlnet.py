"""The ControlNet that a plan with `train_adapter` is taken to train."""

from __future__ import annotations

from placement.checkpoints.model_folder import ModelSpec


def controlnet_for(unet: ModelSpec) -> ModelSpec:
    """The ControlNet that copies a UNet's encoder, as `ControlNetModel.from_unet` builds it."""
    shared = """
        in_channels down_block_types block_out_channels layers_per_block norm_num_groups
        cross_attention_dim attention_head_dim num_attention_heads
        transformer_layers_per_block use_linear_projection only_cross_attention mid_block_type
        addition_embed_type addition_time_embed_dim projection_class_embeddings_input_dim
        class_embed_type num_class_embeds encoder_hid_dim encoder_hid_dim_type
        resnet_time_scale_shift
    """.split()
    config = {key: value for key, value in unet.config.items() if key in shared}
    return ModelSpec("diffusers", "ControlNetModel", config)
