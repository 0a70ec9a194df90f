"""Weight formats: what each one is, which one each matrix gets, and the factors of the calibrated ones' inputs."""
