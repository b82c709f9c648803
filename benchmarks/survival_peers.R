# Rscript survival_peers.R TASK FILE ROWS COLUMNS prints the task's best time and then its results.
suppressMessages({library(survival); library(riskRegression); library(glmnet)})
data.table::setDTthreads(1)
given <- commandArgs(trailingOnly = TRUE)
shape <- as.integer(given[3:4])
values <- matrix(readBin(given[2], "double", prod(shape)), shape[1])
patients <- data.frame(time = values[, 1], event = values[, 2])
outcome <- Surv(patients$time, patients$event)
scores <- values[, 3]
predictors <- values[, -(1:2)]

task <- switch(given[1],
  concordancefit = function() {
    fit <- concordancefit(outcome, scores, reverse = TRUE, timefix = FALSE)
    c(fit$concordance, sqrt(fit$var))
  },
  Score = function() {
    fit <- Score(list(scores), Hist(time, event) ~ 1, patients, metrics = "auc", times = 1, null.model = FALSE)
    c(fit$AUC$score$AUC, fit$AUC$score$se)
  },
  glmnet = function() {
    fit <- glmnet(predictors, outcome, family = "cox", cox.ties = "efron", lambda.min.ratio = 0.05, standardize = FALSE)
    c(fit$lambda, as.matrix(fit$beta))
  }
)
seconds <- c()
while (length(seconds) < 5 && sum(seconds) < 5) seconds <- c(seconds, system.time(results <- task())[["elapsed"]])
cat(format(c(min(seconds), results), digits = 15))
