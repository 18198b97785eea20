"""`runner doctor`: whether training can work on this machine or cluster, and what to mend where it cannot."""
