"""Everything that patches Triton or extends its private interpreter."""
