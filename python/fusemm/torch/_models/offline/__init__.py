"""`fusemm quantize`: from one checkpoint to another, with no model in memory."""
