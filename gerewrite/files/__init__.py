"""Reading and writing files safely, whatever model they hold."""
