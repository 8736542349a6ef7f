CANDIDATE, RIVAL = "candidate", "rival"
