import sut

result = sut.run(sut.RunOptions(dtype="int8", accuracy=True, samples=16))
print(result.status, result.scores)
print(sut.score(result.out, samples=16).accuracy_txt())
