from sut.report.html import write_bench_page as write_bench_page
