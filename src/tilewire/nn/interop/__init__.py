"""Making a sharded model right under the tools of torch and of transformers."""
