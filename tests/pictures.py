"""Random pictures, and what transformers makes of prompts that hold them."""

import io

import numpy as np
import PIL.Image
import torch

from tests.checkpoints import IMAGE_PROCESSOR, IMAGE_TOKEN


def picture(width, height, seed=0, format="PNG", **options):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return saved(PIL.Image.fromarray(pixels), format, **options)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


@torch.no_grad()
def transformers_answer(model, tokens, files, count):
    """The whole prompt, the greedy tokens and their log-probabilities. `tokens` has one image token for each file."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    pictures = [PIL.Image.open(io.BytesIO(file)) for file in files]
    inputs = Qwen2VLImageProcessorPil(**IMAGE_PROCESSOR)(pictures, return_tensors="pt") if files else {}
    sizes = (int(grid.prod()) // 4 for grid in inputs.get("image_grid_thw", ()))
    prompt = [each for token in tokens for each in [token] * (next(sizes) if token == IMAGE_TOKEN else 1)]
    ids = torch.tensor([prompt])
    done = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        mm_token_type_ids=(ids == model.config.image_token_id).int(),
        **inputs,
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logprobs = torch.cat(done.logits).log_softmax(1).amax(1)
    return prompt, done.sequences[0, len(prompt) :].tolist(), logprobs.tolist()
