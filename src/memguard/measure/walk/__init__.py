"""From named roots to the bytes that each route keeps alive."""
