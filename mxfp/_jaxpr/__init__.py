"""Reading and rewriting jaxprs. Nothing here knows of quantizing."""
