"""Vocabularies, which give class names their ids, and dense targets for ids far apart."""
