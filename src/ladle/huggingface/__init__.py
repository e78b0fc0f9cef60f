"""ladle for Hugging Face transformers."""

from ladle._errors import needs_extra as _needs_extra

with _needs_extra("huggingface", "ladle.huggingface"):
    from ladle.huggingface._seq2seq import Seq2SeqTrainer
    from ladle.huggingface._trainer import Trainer

__all__ = ["Seq2SeqTrainer", "Trainer"]
