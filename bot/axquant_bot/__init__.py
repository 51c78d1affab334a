"""The publishing bot."""
