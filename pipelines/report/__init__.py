"""The results file of an evaluation, and the HTML report of a run or an evaluation."""
