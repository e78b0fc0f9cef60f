"""transformers' Seq2SeqTrainer, on ladle's loaders."""

from typing import Any

import torch
import transformers

from ladle.huggingface._inputs import Inputs
from ladle.huggingface._trainer import Trainer


class _PromptsPaddedOnTheLeft(transformers.Seq2SeqTrainer):
    """A loader pads on the right, where a model with no encoder would continue the padding."""

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *others: Any, **keywords: Any
    ) -> Any:
        step, own = super().prediction_step, self.accelerator.unwrap_model(self.model)
        generates = getattr(self.args, "predict_with_generate", False) and not prediction_loss_only
        if not generates or not isinstance(inputs, Inputs) or own.config.is_encoder_decoder:
            return step(model, inputs, prediction_loss_only, *others, **keywords)
        if inputs.is_packed:
            raise ValueError(
                "predict_with_generate would continue only the last document of each pack. "
                "Evaluate on the documents, without pack()."
            )
        prompts = _padded_on_the_left(inputs, own.generation_config.pad_token_id)
        _, generated, _ = step(model, prompts, False, *others, **keywords)
        if "labels" not in inputs:
            return None, generated, None
        # Padding on the left would move the positions, and so change the loss.
        loss, _, _ = step(model, inputs, True, *others, **keywords)
        return loss, generated, inputs["labels"].to(self.args.device)


class Seq2SeqTrainer(Trainer, _PromptsPaddedOnTheLeft):
    """`ladle.huggingface.Trainer` with `predict_with_generate`, as in transformers' class.

    >>> import ladle.huggingface, transformers
    >>> config = transformers.T5Config(vocab_size=9, d_model=4, d_ff=4, num_layers=1, num_heads=1)
    >>> model = transformers.T5ForConditionalGeneration(config)
    >>> arguments = transformers.Seq2SeqTrainingArguments(predict_with_generate=True)
    >>> trainer = ladle.huggingface.Seq2SeqTrainer(model, arguments)
    """

    __module__ = "ladle.huggingface"


def _padded_on_the_left(inputs: Inputs, pad: int | None) -> dict[str, Any]:
    prompts = {name: one for name, one in inputs.items() if name != "labels"}
    if (mask := prompts.get("attention_mask")) is None or mask.ndim != 2:
        return prompts
    padding, width = (mask.flip(1) == 0).cumprod(1).sum(1, keepdim=True), mask.shape[1]
    columns = (torch.arange(width, device=mask.device) - padding) % width
    for name, values in prompts.items():
        if torch.is_tensor(values) and values.shape == mask.shape:
            prompts[name] = values.gather(1, columns)
    if pad is not None and "input_ids" in prompts:  # the generations begin with their prompts
        prompts["input_ids"] = prompts["input_ids"].masked_fill(prompts["attention_mask"] == 0, pad)
    return prompts
