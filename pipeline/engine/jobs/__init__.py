"""The kinds of job, a class each: what a job needs, what its key holds, and which files its result consists of."""
