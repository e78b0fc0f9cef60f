"""The callback that Lightning adds to every Trainer, through ladle's entry points.

It is outside the ladle package, so that a program that does not use ladle never imports that.
"""
