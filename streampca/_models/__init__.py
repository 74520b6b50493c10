"""What a fit returns: models and statistics."""
