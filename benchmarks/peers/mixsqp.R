# Arguments: a row-major file of doubles, the row count, the source count, convtol.sqp and tol.svd.
# Prints the BLAS library, the seconds of the solve, and the weights, one per line.
library(mixsqp)
set.seed(0)

arguments <- commandArgs(trailingOnly = TRUE)
numbers <- as.numeric(arguments[-1])
n <- numbers[1]
k <- numbers[2]
likelihoods <- matrix(readBin(arguments[1], "double", n * k), n, k, byrow = TRUE)
control <- list(
  convtol.sqp = numbers[3], tol.svd = numbers[4], normalize.rows = FALSE, verbose = FALSE
)

warm_up <- mixsqp(likelihoods[seq_len(min(n, 2 * k + 100)), ], control = control)
seconds <- system.time(fit <- mixsqp(likelihoods, control = control))[["elapsed"]]

blas <- extSoftVersion()[["BLAS"]]
writeLines(c(file.path(basename(dirname(blas)), basename(blas)), sprintf("%.17g", c(seconds, fit$x))))
