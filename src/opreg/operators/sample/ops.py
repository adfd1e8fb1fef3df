from opreg.operators.sample.reference import sample as sample
