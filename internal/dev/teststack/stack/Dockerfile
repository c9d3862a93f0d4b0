FROM postgres
COPY stock /www/cgi-bin/
RUN chmod +x /www/cgi-bin/stock
CMD ["httpd", "-f", "-h", "/www"]
