"""Kills and power cuts that may happen on any filesystem, derived from one recorded run.

A power cut loses any data, size or name that no finished flush covers. The model leaves out what the
program would have done had its threads met in another order, writes through io_uring or Linux AIO, and
filesystems or drives that lose what they were asked to flush.
"""
