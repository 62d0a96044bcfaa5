"""Putting an existing PyTorch model in NVFP4."""

from megafp4.conversion.convert import ConversionReport, conversion_report, convert, unconvert

__all__ = ["ConversionReport", "conversion_report", "convert", "unconvert"]
