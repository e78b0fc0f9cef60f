"""Vocab, which maps class names to ids, and compact, which maps sparse ids to dense targets."""
