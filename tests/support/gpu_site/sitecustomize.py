import fake_cuda

fake_cuda.install(setattr)
