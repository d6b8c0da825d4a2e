"""Listed terms in streamed text: the glossary, which rewrites them, and the content filter."""
