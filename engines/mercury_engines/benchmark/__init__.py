"""Times a back end on published model shapes with dummy weights. Needs neither Ray nor a download."""
