"""Shape, chunks and memory in; a plan out. Nothing here touches data."""
