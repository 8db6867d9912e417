"""From flags, mappings and suite files to cases."""
