"""The task of counting objects in fibre videos, and their folders of results."""
