"""What runs tasks: the local engine, a remote server, Ray replicas or recorded samples."""
